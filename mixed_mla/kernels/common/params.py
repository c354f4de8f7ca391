"""What a kernel is given: a Variant when it is compiled, and a Call when it is launched."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from mixed_mla.problem import ROPE_WIDTH, VALUE_WIDTH
from mixed_mla.runtime.workspace import SYNC_SLOT_WORDS

# Jit functions can read only constexpr globals.
LATENT = tl.constexpr(VALUE_WIDTH)
ROPE = tl.constexpr(ROPE_WIDTH)
SYNC_SLOT = tl.constexpr(SYNC_SLOT_WORDS)
INFINITY = tl.constexpr(float("inf"))


@dataclass(frozen=True)
class Variant:
    """Everything that needs its own compilation. Batch size, lengths and program count do not."""

    kernel: str  # "portable", "hopper", or "merge" for the second launch
    arch: str  # Machine.arch; "cpu" is the interpreter
    cache: str  # "bf16", "fp16", "e4m3fn", "e4m3fnuz" or "mxfp4"
    q_type: str = "bf16"
    rows: int = 16  # query rows (tokens x heads) that share each loaded tile
    m_blocks: int = 1  # programs that read the same tiles side by side, each for its own rows
    tile: int = 64
    warps: int = 4
    stages: int = 2
    merge: str = "last"
    math: str = "16-bit"
    page_size: int = 0  # 0 for the ragged layout
    scales_aligned: bool = True  # MXFP4 scale rows start on 8-byte boundaries
    unless_uniform: bool = False  # do nothing if the offsets are those of a uniform batch
    imitate: str = ""  # the portable loop takes this architecture's arithmetic, so that tests can run AMD's elsewhere

    @property
    def cache_key(self) -> str:
        """Names this in Triton's disk cache, which would otherwise miss a change to the properties below."""
        derived = [name for name, member in vars(Variant).items() if isinstance(member, property)]
        return f"{self} {[getattr(self, name) for name in derived if name != 'cache_key']}"

    @property
    def is_fp8(self) -> bool:
        return self.cache.startswith("e4m3")

    @property
    def columns_per_word(self) -> int:
        """Cache columns in 16 bits."""
        return 4 if self.cache == "mxfp4" else 2 if self.is_fp8 else 1

    @property
    def token_bytes(self) -> int:
        return (VALUE_WIDTH + ROPE_WIDTH) * 2 // self.columns_per_word

    @property
    def design(self) -> str:
        """The architecture whose way through the portable loop is taken."""
        return self.imitate or self.arch

    @property
    def has_fp8(self) -> bool:
        """Whether the hardware converts and multiplies this cache's kind of FP8."""
        if self.cache == "e4m3fnuz":
            return self.design == "gfx942"
        is_recent_nvidia = self.design.startswith("sm") and int(self.design[2:]) >= 89
        return self.cache == "e4m3fn" and (self.design == "gfx950" or is_recent_nvidia)

    @property
    def operand_type(self) -> tl.dtype:
        """What Q, the cache and the weights are multiplied as. The interpreter cannot multiply bf16."""
        if self.math == "fp8":
            return tl.float8e4b8 if self.cache == "e4m3fnuz" else tl.float8e4nv
        if self.cache == "fp16" or (self.is_fp8 and not (self.design == "gfx950" and self.has_fp8)):
            return tl.float16
        return tl.float32 if self.arch == "cpu" else tl.bfloat16

    @property
    def operand_bits(self) -> int:
        """Q and the weights are scaled up to 2 ** this, to use a narrow type's range; 0 if it needs no scaling."""
        return 7 if self.math == "fp8" else 15 if self.operand_type == tl.float16 else 0

    @property
    def headroom_bits(self) -> int:
        """Weights may reach 2 ** this before the sums are rescaled. Only the Hopper loop puts that off."""
        return 8 if self.kernel == "hopper" else 0

    @property
    def weight_gain(self) -> float:
        return 2.0 ** max(self.operand_bits - self.headroom_bits, 0)

    @property
    def max_spins(self) -> int:
        """Looks at a counter, 0.4 us each, before a program stops waiting. The interpreter runs one at a time."""
        return 1 if self.arch == "cpu" else 1024

    @property
    def merge_sizes(self) -> tuple[int, ...]:
        """The numbers of parts that the merge is compiled for. Each adds to the compile time."""
        return (2, 4, 8, 16, 32, 64, 128) if self.kernel == "hopper" else (4, 32)

    @property
    def part_type(self) -> tl.dtype:
        """A part is a weighted mean of stored values. Those of FP8 fit fp16, and the others need a wider range.

        bf16 has it, but is coarser than an fp16 output, and the interpreter rounds to it badly.
        """
        if self.is_fp8:
            return tl.float16
        return tl.bfloat16 if self.q_type == "bf16" and self.arch != "cpu" else tl.float32

    @property
    def part_gain(self) -> float:
        """Parts are stored times this, which takes FP8's largest value, 448, near the top of fp16."""
        return 64.0 if self.is_fp8 else 1.0


class KernelParams(NamedTuple):
    """One kernel argument. Fields are tensors or addresses on the host, and pointers or scalars in a kernel."""

    q: Any
    kv: Any  # bytes
    kv_scale: Any  # one float32, or MXFP4's bytes
    qo_indptr: Any
    kv_index: Any  # kv_indptr, or kv_lens when paged
    block_table: Any
    out: Any
    lse: Any
    parts: Any
    stats: Any
    counters: Any
    q_batch_stride: Any  # in elements; the batch stride is used only when paged
    q_token_stride: Any
    q_head_stride: Any
    page_stride: Any  # in bytes
    token_stride: Any
    scale_stride: Any
    table_stride: Any
    batch: Any
    heads: Any
    total_q: Any
    q_len: Any  # the mean, rounded down; exact when paged
    kv_len: Any  # the most that the block table can hold when paged, otherwise a hint
    capacity: Any  # the cache's pages, or its tokens in the ragged layout
    uniform_units: Any  # how to cut the batch if it turns out to have the hinted lengths: see `plan_uniform_split`
    uniform_pitch: Any
    uniform_share: Any
    wants_lse: Any
    sm_scale: Any
