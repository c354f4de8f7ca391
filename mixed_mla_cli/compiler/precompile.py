"""Filling Triton's disk cache from several processes, before any row is timed."""

import multiprocessing
import time
from collections.abc import Sequence

from mixed_mla.backends.triton_backend import compile_variant
from mixed_mla.kernels.common.params import Variant
from mixed_mla_cli.errors import describe_error


def _compile(variant: Variant) -> tuple[Variant, str | None]:
    try:
        compile_variant(variant)
    except Exception as error:  # the compiler's errors share no base class
        return variant, describe_error(error).strip().splitlines()[-1]
    return variant, None


def precompile(variants: Sequence[Variant], jobs: int, deadline: float) -> set[Variant]:
    """The variants that built before `deadline`, a time.monotonic() value."""
    built = set()
    # Spawned, since a forked process cannot use its parent's GPU driver. Leaving the block ends the workers.
    with multiprocessing.get_context("spawn").Pool(min(jobs, len(variants))) as pool:
        outcomes = pool.imap_unordered(_compile, variants)
        for done in range(len(variants)):
            try:
                variant, failure = outcomes.next(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                print(f"# Out of compile time with {len(variants) - done} variants left; a second run carries on.")
                break
            if failure:
                print(f"# {variant} does not build: {failure}", flush=True)
            else:
                built.add(variant)
    return built
