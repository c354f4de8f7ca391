"""The Hopper loop's settings, and what follows from them: operand types, shared memory and registers."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import triton.language as tl

from mixed_mla.device import DeviceInfo
from mixed_mla.kernels.common.variant import Variant
from mixed_mla.problem import Problem
from mixed_mla.rows import HopperRow


@dataclass(frozen=True, kw_only=True)
class HopperVariant(Variant):
    """`stages` is the size of the ring of tiles in shared memory."""

    row_type: ClassVar[type] = HopperRow
    is_gluon: ClassVar[bool] = True

    @classmethod
    def unsupported_reason(cls, problem: Problem, row: HopperRow) -> str | None:
        if problem.device.arch != "sm90":
            return f"a HopperRow needs an sm90 GPU, got {problem.device.arch}"
        if problem.tensors.kv.dtype == torch.float8_e4m3fnuz:
            return "a HopperRow reads FP8 as e4m3fn, got e4m3fnuz"
        if problem.kv_format == "mxfp4" and problem.widths.latent != 512:
            return f"a HopperRow reads MXFP4 with 512 latent columns, got {problem.widths.latent}"
        return None

    @classmethod
    def configure(cls, problem: Problem, row: HopperRow, inputs: dict[str, Any]) -> Self:
        block_m = row.block_m or next((size for size in (16, 32) if problem.query_rows <= size), 64)
        settings: dict[str, Any] = {"block_m": block_m, "merge": "wait", "math": row.math}
        if block_m == 16 and problem.kv_layout == "ragged" and problem.kv_format != "fp8_ds_mla":
            variant: Any = SingleWarpgroupVariant(**inputs, **settings, stages=row.stages)
        else:
            variant = cls(**inputs, **settings, stages=row.stages + 1)  # one more tile is being multiplied
        while variant.shared_bytes > problem.device.shared_bytes:
            variant = replace(variant, stages=variant.stages - 1)
        return variant

    def kernel(self) -> Any:
        from mixed_mla.kernels.sm90.specialized_loop import warp_specialized_kernel  # Gluon differs between releases

        return warp_specialized_kernel

    def compile_options(self) -> dict[str, Any]:
        return {"num_warps": 4, "maxnreg": 128}  # four warpgroups fill an SM's registers

    def max_programs(self, device: DeviceInfo) -> int:
        return device.processors

    @property
    def is_wide(self) -> bool:
        """Then the accumulators leave few registers, and the tensor cores bound the loop, not memory."""
        return self.block_m == 64

    @property
    def accumulating_warps(self) -> int:
        return 8

    @property
    def registers(self) -> tuple[int, int]:
        """Of a thread that scores and of one that accumulates. The loading threads get what is left of 512."""
        return {16: (136, 144), 32: (128, 152), 64: (104, 176)}[self.block_m]

    @property
    def value_type(self) -> tl.dtype:
        """What the latent columns and p are multiplied as."""
        return tl.bfloat16 if self.kv_type == "bf16" or self.kv_format == "mxfp4" else tl.float16

    @property
    def key_type(self) -> tl.dtype:
        """What the latent columns and Q are multiplied as."""
        is_fp8 = self.kv_format == "fp8" and (self.q_type == "e4m3fn" or self.math == "fp8")
        return tl.float8e4nv if is_fp8 else self.value_type

    @property
    def rope_type(self) -> tl.dtype:
        return tl.bfloat16 if self.kv_format == "fp8_ds_mla" else self.key_type

    @property
    def dequantizes_keys(self) -> bool:
        return self.columns_per_word > 1 and self.key_type != tl.float8e4nv

    @property
    def dequantizes_rope(self) -> bool:
        return self.dequantizes_keys and self.kv_format != "fp8_ds_mla"

    @property
    def q_bits(self) -> int:
        """Each row of Q is scaled to just under 2 ** this, to fit a type of less range; 0 if it fits as it is."""
        if self.key_type == tl.float8e4nv:
            return 0 if self.q_type == "e4m3fn" else 8
        return 15 if self.key_type == tl.float16 and self.q_type == "bf16" else 0

    @property
    def p_bits(self) -> float:
        """A row's largest p is about 2 ** this after a rescale, which keeps small ones out of fp16's subnormals."""
        return 7.0 if self.value_type == tl.float16 else 0.0

    @property
    def scale_blocks(self) -> int:
        """Scales of a token's latent columns."""
        return {"mxfp4": self.latent // 32, "fp8_ds_mla": 4}.get(self.kv_format, 0)

    @property
    def p_replaces_rope(self) -> bool:
        """A tile's rope columns are spent once it is scored, so its p can take their place if they are as large."""
        return self.rope_bytes == 2 * self.block_m == 128

    @property
    def items(self) -> int:
        """Work items that can be under way: one for each tile in the ring, one being finished, and one announced."""
        return self.stages + 2

    @property
    def shared_bytes(self) -> int:
        """An upper bound. It must be close, since a wide block of a 16-bit cache leaves 100 bytes."""
        scales = {"mxfp4": 68, "fp8_ds_mla": 28}.get(self.kv_format, 0)
        p = 0 if self.p_replaces_rope else 2 * self.block_m
        stage = self.block_n * (2 * self.latent // self.columns_per_word + self.rope_bytes + p + scales + 4)
        q = self.block_m * (self.latent + self.rope) * self.key_type.primitive_bitwidth // 8
        combine = 256 * self.partial_vector + 512
        return self.stages * (stage + 16) + self.items * 72 + q + 136 * self.block_m + combine + 160

    @property
    def key_step(self) -> int:
        """Columns that are dequantised at a time: as many as the registers hold."""
        return 64 if self.is_wide else 128 if self.block_m == 16 else 64

    @property
    def value_step(self) -> int:
        """Tokens, likewise."""
        if self.is_wide and self.columns_per_word > 1:
            return 16 if self.scale_blocks else 32
        return 32 if self.kv_format == "mxfp4" else 64

    @property
    def holds_copies(self) -> bool:
        """Whether the second tile waits for Q, whose later rows would otherwise queue behind a whole ring of copies."""
        return self.is_wide

    @property
    def has_one_bias(self) -> bool:
        """For a whole tile, which lies in one page. The mask then hides the tokens past the end."""
        is_in_one_page = self.layout.has_id_per_page and self.page_size % self.block_n == 0
        return not self.scale_blocks and (is_in_one_page or not self.layout.has_ids)

    @property
    def start_cost(self) -> int:
        return 2 if self.is_wide else 1

    @property
    def max_partials(self) -> int:
        return 256

    @property
    def merge_sizes(self) -> tuple[int, ...]:
        return 2, 4, 8, 16, 32, 64, 128, 256

    @property
    def merge_vectors(self) -> int:
        return 1024 if self.block_m == 16 and self.partial_vector == 8 else 2048

    @property
    def merges_spare(self) -> bool:
        return self.merge_vectors == 1024

    @property
    def partial_run(self) -> int:
        """Stores of 16 bytes then fill whole lines, as they do in order for the wider float32."""
        return 2 if (self.kv_format, self.latent) == ("fp8", 512) else 0


@dataclass(frozen=True, kw_only=True)
class SingleWarpgroupVariant(HopperVariant):
    def kernel(self) -> Any:
        from mixed_mla.kernels.sm90.single_loop import single_warpgroup_kernel

        return single_warpgroup_kernel

    def compile_options(self) -> dict[str, Any]:
        return {"num_warps": 4}

    def max_programs(self, device: DeviceInfo) -> int:
        """The registers hold two. The driver takes 1 KiB for each, and an SM has that much more than one may use."""
        return device.processors * min((device.shared_bytes + 1024) // (self.shared_bytes + 1024), 2)

    @property
    def accumulating_warps(self) -> int:
        return 4

    @property
    def value_step(self) -> int:
        return 64

    @property
    def start_cost(self) -> int:
        return 2

    @property
    def max_partials(self) -> int:
        return 264

    @property
    def merge_sizes(self) -> tuple[int, ...]:
        return 2, 4, 8, 16, 32, 64, 128

    @property
    def merge_vectors(self) -> int:
        return 1024

    @property
    def merges_spare(self) -> bool:
        return False
