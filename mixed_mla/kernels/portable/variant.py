"""The portable loop's settings, and the arithmetic that it takes on each architecture."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import triton.language as tl

from mixed_mla.kernels.common.variant import Variant
from mixed_mla.problem import Problem
from mixed_mla.rows import TritonRow


def _has_fp8(arch: str, kv_type: str) -> bool:
    if kv_type == "e4m3fnuz":
        return arch == "gfx942"
    return kv_type == "e4m3fn" and (arch == "gfx950" or (arch.startswith("sm") and int(arch[2:]) >= 89))


@dataclass(frozen=True, kw_only=True)
class PortableVariant(Variant):
    row_type: ClassVar[type] = TritonRow

    @classmethod
    def unsupported_reason(cls, problem: Problem, row: TritonRow) -> str | None:
        arch = problem.device.arch
        kv_type = "e4m3fnuz" if problem.tensors.kv.dtype == torch.float8_e4m3fnuz else "e4m3fn"
        if row.math == "fp8" and not (_has_fp8(arch, kv_type) or (arch, kv_type) == ("cpu", "e4m3fn")):
            return f'math="fp8" needs hardware that multiplies {kv_type}, got {arch}'
        if arch == "sm75" and problem.kv_format == "mxfp4":
            return "MXFP4 needs 72 KiB of shared memory before sm80, and an sm75 GPU has 64"
        if row.merge == "wait" and problem.device.is_amd:
            return f'merge="wait" is untested on AMD GPUs; use "last" or "launch" on {arch}'
        return None

    @classmethod
    def configure(cls, problem: Problem, row: TritonRow, inputs: dict[str, Any]) -> Self:
        arch, has_ids = problem.device.arch, problem.kv_layout != "ragged"
        block_n = min(row.tile, 64) if has_ids and problem.device.is_amd else row.tile  # ids take registers
        # Elsewhere the loop would spill on 32 rows, so it takes more m blocks, which share tiles through the caches.
        has_room = arch == "cpu" or (arch, inputs["kv_type"], has_ids) == ("gfx950", "e4m3fn", False) and block_n <= 64
        block_m = 32 if has_room and problem.query_rows > 16 else 16
        settings: dict[str, Any] = {"warps": row.warps, "stages": row.stages, "merge": row.merge, "math": row.math}
        return cls(**inputs, block_m=block_m, block_n=block_n, **settings)

    def kernel(self) -> Any:
        from mixed_mla.kernels.portable.loop import portable_kernel

        return portable_kernel

    def compile_options(self) -> dict[str, Any]:
        options = super().compile_options()
        if self.layout.has_ids:
            options["num_stages"] = 2 * self.stages - 1  # Triton gives half of the steps ahead to the ids
        if self.arch.startswith("gfx"):
            options["matrix_instr_nonkdim"] = 16
        return options

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability, or 0."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def has_row_scales(self) -> bool:
        """A float32 for each group of a token's latent columns."""
        return self.kv_format == "fp8_ds_mla"

    @property
    def groups(self) -> int:
        """Of latent columns. Before sm80, operands pass through shared memory as float32, and all would not fit."""
        return 4 if self.has_row_scales or 0 < self.sm < 80 else 1

    @property
    def element_type(self) -> str:
        """Of the latent columns."""
        return "e4m3fn" if self.has_row_scales else self.kv_type

    @property
    def has_fp8(self) -> bool:
        """Whether the hardware converts and multiplies this cache's kind of FP8."""
        return _has_fp8(self.arch, self.element_type)

    @property
    def operand_type(self) -> tl.dtype:
        """What Q, the cache and p are multiplied as."""
        if self.math == "fp8":
            return tl.float8e4b8 if self.kv_type == "e4m3fnuz" else tl.float8e4nv
        if self.kv_type == "fp16" or ("e4m3" in self.element_type and not (self.arch == "gfx950" and self.has_fp8)):
            return tl.float16
        return self.wide_type

    @property
    def wide_type(self) -> tl.dtype:
        """With bf16's range. The interpreter cannot multiply that, nor GPUs before sm80 convert to it."""
        return tl.float32 if self.arch == "cpu" or 0 < self.sm < 80 else tl.bfloat16

    @property
    def rope_type(self) -> tl.dtype:
        return self.wide_type if self.has_row_scales else self.operand_type

    @property
    def operand_bits(self) -> int:
        """Q and p are scaled up to 2 ** this, to use a narrow type's range; 0 if it needs no scaling."""
        return 7 if self.math == "fp8" else 15 if self.operand_type == tl.float16 else 0

    @property
    def acc_gain(self) -> float:
        return 2.0**self.operand_bits
