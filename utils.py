"""Seeding, cache flushing and comparison. The runner brings its own copy of this file."""

import random
from collections.abc import Callable

import numpy as np
import torch

from task import input_t, output_t

_FLUSH_BYTES = 1 << 30  # four times the MI355X's last cache; the runner's 67 GB would not fit most GPUs


def set_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def get_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def clear_l2_cache_large() -> None:
    """Start overwriting the GPU's caches and return at once, so that the next call's host time hides behind it."""
    if torch.cuda.is_available():
        torch.randn(_FLUSH_BYTES // 4, device="cuda")


def describe_mismatch(output: object, expected: torch.Tensor) -> str | None:
    """Why `output` cannot be compared with `expected`, if it cannot."""
    if not isinstance(output, torch.Tensor):
        return f"expected a tensor, got {type(output).__name__}"
    if (output.shape, output.dtype, output.device) == (expected.shape, expected.dtype, expected.device):
        return None
    wanted, got = (f"{x.dtype} {tuple(x.shape)} on {x.device}" for x in (expected, output))
    return f"expected {wanted}, got {got}"


def relative_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    """|output - expected| / |expected| in the L2 norm, or infinity if `output` holds a NaN."""
    distance = (output.double() - expected).norm()
    error = distance / expected.double().norm().clamp(min=torch.finfo(torch.float64).tiny)
    return float("inf") if error.isnan() else error.item()


def make_match_reference(
    reference: Callable[[input_t], output_t], rtol: float = 1e-5, atol: float = 1e-8, tol_err_ratio: float = 0.05
) -> Callable[[input_t, output_t], tuple[bool, str]]:
    """The leaderboard's rule: at most `tol_err_ratio` of the elements may miss the tolerance, NaNs included."""

    def match_reference(data: input_t, output: output_t) -> tuple[bool, str]:
        expected = reference(data)
        if mismatch := describe_mismatch(output, expected):
            return False, mismatch
        misses = int((~torch.isclose(output, expected, rtol=rtol, atol=atol)).sum())
        share = misses / max(output.numel(), 1)
        return (
            share <= tol_err_ratio,
            f"{share:.2%} of elements miss rtol={rtol}, atol={atol} (at most {tol_err_ratio:.0%})",
        )

    return match_reference
