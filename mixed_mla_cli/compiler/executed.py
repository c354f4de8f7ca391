"""Counts the instructions that a row's gfx950 kernels run, in the emulator and on inputs of zeros."""

from dataclasses import replace
from typing import Any

import torch

from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.problem import Shape, Tensors
from mixed_mla.runtime.dispatch import bind_row
from mixed_mla.runtime.meta import meta_problem
from mixed_mla_cli.emulator import Launch, emulating

TOKENS = 128  # the unit in which loops are compared
_COMBINE_SOURCE = "combine.py"


def _launches(shape: Shape, row: Any) -> list[Launch]:
    problem = meta_problem(shape, row.kv_format, KNOWN_DEVICES["gfx950"])
    tensors: Any = [each if each is None else torch.zeros_like(each, device="cpu") for each in problem.tensors]
    sequences = torch.arange(shape.batch + 1, dtype=torch.int32)
    tensors = Tensors(*tensors)._replace(qo_indptr=sequences, kv_indptr=sequences * shape.kv_len)
    with emulating("gfx950") as gpu:
        bind_row(replace(problem, tensors=tensors), row)(tensors)
    return gpu.launches


def instructions_for_tokens(row: Any) -> int:
    """What TOKENS more add to the busiest wave of a program that is well into its loop."""
    short, long = (_launches(Shape(1, n * TOKENS), replace(row, programs=1))[0].instructions().max() for n in (8, 16))
    return round((long - short) / 8)


def instructions_to_combine(shape: Shape, row: Any) -> int:
    """Of the busiest wave: in the combine, and in any later launch.

    That depends on how many programs share a sequence, and not on how long they work, so the sequences are shortened.
    """
    kv_len = min(shape.kv_len, 2 * TOKENS * -(-row.programs // shape.batch))
    first, *later = _launches(shape._replace(kv_len=kv_len), row)
    return int(first.instructions(source=_COMBINE_SOURCE).max() + sum(each.instructions().max() for each in later))
