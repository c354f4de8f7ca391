"""The CDNA 4 loop's settings."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import triton

from mixed_mla.heuristics.gfx950 import cdna4_unsupported_cache
from mixed_mla.kernels.common.combine_launch import CombineVariant
from mixed_mla.kernels.common.variant import Variant
from mixed_mla.problem import Problem
from mixed_mla.rows import CDNA4Row


@dataclass(frozen=True, kw_only=True)
class CDNA4Variant(Variant):
    row_type: ClassVar[type] = CDNA4Row
    is_gluon: ClassVar[bool] = True

    @classmethod
    def unsupported_reason(cls, problem: Problem, row: CDNA4Row) -> str | None:
        if problem.device.arch != "gfx950":
            return f"a CDNA4Row needs a gfx950 GPU, got {problem.device.arch}"
        return cdna4_unsupported_cache(problem)

    @classmethod
    def configure(cls, problem: Problem, row: CDNA4Row, inputs: dict[str, Any]) -> Self:
        return cls(**inputs, block_n=128, merge=row.merge)

    def kernel(self) -> Any:
        from mixed_mla.kernels.gfx950.loop import cdna4_kernel  # Gluon's interface changes between releases

        return cdna4_kernel

    def compile_options(self) -> dict[str, Any]:
        # Before 3.8, LLVM copies every product out of an AGPR unless it is held to half the registers. FP8 with ids
        # needs more than that, and has the time.
        fits_half = self.kv_format == "mxfp4" or not self.layout.has_ids
        is_held = fits_half and triton.__version__.startswith(("3.6.", "3.7."))
        return {"num_warps": 4, "waves_per_eu": 2 if is_held else 1}

    @property
    def merge_sizes(self) -> tuple[int, ...]:
        return (2, 4, 16) if self.merge == "last" else (2, 4, 8, 16, 32, 64)

    @property
    def merge_vectors(self) -> int:
        """A program's whole slice if each has one, and four whole partials if it combines alone."""
        return 4096 if self.merge == "last" else 1024

    @property
    def partial_vector(self) -> int:
        """Of float32 too, which halves the work that goes with each vector."""
        return 8


@dataclass(frozen=True, kw_only=True)
class CDNA4CombineVariant(CDNA4Variant):
    @classmethod
    def after(cls, first: Variant) -> Variant:
        """It serves the portable loop too, but that must not come to depend on an untested release's Gluon."""
        if cls.is_tested():
            return cls(**first.inputs(), block_m=first.block_m, merge="launch")
        return CombineVariant.after(first)

    def kernel(self) -> Any:
        from mixed_mla.kernels.gfx950.tiling import cdna4_combine_kernel

        return cdna4_combine_kernel
