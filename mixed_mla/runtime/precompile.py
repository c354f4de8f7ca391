"""Fills Triton's disk cache from several processes at once. It needs no GPU.

Each variant gets a new interpreter. A fork could not use its parent's GPU driver, multiprocessing's spawn would run the
caller's script again and is refused to an engine's daemonic workers, and a failed assertion in the compiler ends the
whole process.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from mixed_mla.backends.triton_backend import triton_plan
from mixed_mla.heuristics.defaults import guard_row
from mixed_mla.kernels.common.variant import Variant
from mixed_mla.kernels.compiling import compile_variant
from mixed_mla.problem import Problem
from mixed_mla.rows import Row

OUT_OF_TIME = "out of time"


def variants_of(problem: Problem, row: Row) -> tuple[Variant, ...]:
    """The attention kernels of ours that a row launches. For aiter, that is the guard."""
    if row.backend == "aiter":
        return triton_plan(problem, guard_row(problem), unless_uniform=True).variants
    return triton_plan(problem, row).variants if row.backend == "triton" else ()


def _compile_apart(variant: Variant, deadline: float | None) -> str | None:
    seconds = None if deadline is None else deadline - time.monotonic()
    if seconds is not None and seconds <= 0:
        return OUT_OF_TIME
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-P", "-m", __name__]
    try:
        run = subprocess.run(
            command, input=pickle.dumps(variant), env=environment, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return OUT_OF_TIME
    if run.returncode < 0:  # its first line is the assertion, and the rest is the whole kernel
        return "the compiler crashed: " + run.stderr.decode(errors="replace").strip().partition("\n")[0][:300]
    return run.stderr.decode(errors="replace").strip().rpartition("\n")[2] if run.returncode else None


def compile_variants(
    variants: Iterable[Variant], jobs: int | None = None, deadline: float | None = None
) -> dict[Variant, str]:
    """Compiles them in order, until `deadline`, a time.monotonic() value. Returns those that failed, with the
    reason."""
    distinct = list(dict.fromkeys(variants))
    with ThreadPoolExecutor(jobs or min(len(os.sched_getaffinity(0)), 16)) as pool:
        reasons = pool.map(lambda variant: _compile_apart(variant, deadline), distinct)
        return {variant: reason for variant, reason in zip(distinct, reasons, strict=True) if reason}


def precompile(
    pairs: Iterable[tuple[Problem, Row]], jobs: int | None = None, deadline: float | None = None
) -> dict[Variant, str]:
    """`compile_variants` for all that these rows launch. Problems on a CPU need nothing."""
    needed = (variants_of(problem, row) for problem, row in pairs if problem.device.arch != "cpu")
    return compile_variants((variant for some in needed for variant in some), jobs, deadline)


if __name__ == "__main__":
    try:
        compile_variant(pickle.load(sys.stdin.buffer))
    except Exception as error:  # the compiler's errors share no base class, and the innermost says the most
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        sys.exit(f"{type(cause).__name__}: {cause}")
