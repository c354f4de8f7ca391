"""Compares a main loop with the portable one, under a release of Triton that it has not run with."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from mixed_mla.heuristics.portable import portable_row_for
from mixed_mla.kernels.common.variant import Variant
from mixed_mla.problem import Launch, Problem, Shape, Tensors
from mixed_mla.rows import Row

_TRIAL_OFFSETS = (0, 900, 900, 977)  # enough to go round the ring and to be split, and one sequence with no keys


def _trial_problem(like: Problem, variant: Variant) -> Problem:
    """A small ragged batch with that problem's types, and as many heads as fill the variant's block."""
    given, slots, heads = like.tensors, _TRIAL_OFFSETS[-1], variant.block_m
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random state alone

    def draw(low: int, high: int, *size: int) -> torch.Tensor:
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8, device="cpu").to(given.q.device)

    # Bytes from 0x3c to 0x3f, with either sign, are numbers of at most 2 in every format.
    kv = draw(0x3C, 0x40, slots, 1, variant.row_bytes) | draw(0, 2, slots, 1, variant.row_bytes) << 7
    tensors: dict[str, Any] = dict.fromkeys(Tensors._fields) | {
        "q": (draw(0, 9, 3, heads, like.widths.columns) - 4.0).to(given.q.dtype),
        "kv": kv.view(given.kv.dtype),
        "kv_scale": draw(123, 127, slots, 24) if like.kv_format == "mxfp4" else None,
        "kv_indptr": torch.tensor(_TRIAL_OFFSETS, device=kv.device),
        "out": given.out.new_zeros(3, heads, like.widths.latent),
    }
    settings: dict[str, Any] = {"kv_layout": "ragged", "shape": Shape(3, slots // 3, heads), "kv_scale": 1.0}
    return replace(like, tensors=Tensors(**tensors), sm_scale=0.02, **settings)


def trial_failure(problem: Problem, row: Any, variant: Variant, bind: Callable[[Problem, Row], Launch]) -> str | None:
    """Why the row's loop cannot be trusted with that problem, if it cannot. It waits for the GPU."""
    trial, answers = _trial_problem(problem, variant), []
    try:
        bind(problem, row)
        tried = bind(trial, replace(row, programs=2))
    except Exception as error:  # the compiler's errors share no base class
        return f"it does not compile: {type(error).__name__}: {str(error)[-200:]}"
    for launch in (tried, bind(trial, portable_row_for(trial))):
        trial.tensors.out.fill_(float("nan"))
        launch(trial.tensors)
        answers.append(trial.tensors.out.float())
    distance = ((answers[0] - answers[1]).norm() / answers[1].norm()).item()
    return None if distance <= 2 * row.error_bound else f"its answer is {distance:.1%} from the portable loop's"
