"""What an attention kernel is compiled for, and the interface of a main loop."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Self

import triton
import triton.language as tl

from mixed_mla.device import DeviceInfo
from mixed_mla.formats.registry import CACHE_FORMATS
from mixed_mla.kernels.common.indexing import KV_LAYOUTS
from mixed_mla.kernels.common.kv_layout import KVLayout
from mixed_mla.problem import Problem, Widths

MAX_PARTIALS = 1023  # what the fields of the arrival counter hold
_TESTED_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Everything that needs a compilation of its own. Batch size, lengths, head count and grid do not.

    A main loop is a subclass that fills in the methods below, listed in `kernels/registry.py`. Kernels receive an
    instance as the constexpr `V`.
    """

    row_type: ClassVar[type]  # the rows that it runs
    is_gluon: ClassVar[bool] = False  # Gluon's interface and the code that it makes change between releases
    more_arguments: ClassVar[dict[str, str]] = {}  # the types of any that follow V. Pointers are 16-byte aligned

    # The inputs.
    arch: str  # "cpu" is the interpreter
    kv_format: str
    kv_layout: str
    latent: int
    rope: int
    page_size: int
    q_type: str  # "bf16", "fp16" or "e4m3fn"
    kv_type: str  # those, "e4m3fnuz", or "u8" for a packed format
    out_type: str
    qo_indptr_type: str  # "i32", "i64", or "" if absent
    kv_indptr_type: str
    kv_lens_type: str
    kv_indices_type: str
    separate_rope: bool  # the cache's rope columns are in a second tensor
    scale_alignment: int  # bytes that divide the start of each row of block scales

    # The settings.
    block_m: int = 16  # query rows (tokens x heads) that share each loaded tile
    block_n: int = 64  # tokens a tile
    warps: int = 4
    stages: int = 2
    merge: str = "last"
    math: str = "16-bit"

    @classmethod
    def unsupported_reason(cls, problem: Problem, row: Any) -> str | None:
        raise NotImplementedError

    @classmethod
    def configure(cls, problem: Problem, row: Any, inputs: dict[str, Any]) -> Self:
        """The variant that runs a supported row. `inputs` has the fields above that describe the inputs."""
        raise NotImplementedError

    def inputs(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.default is MISSING}

    def kernel(self) -> Any:
        """The jit function, which takes (KernelParams, V)."""
        raise NotImplementedError

    def compile_options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def max_programs(self, device: DeviceInfo) -> int:
        """Programs that wait for each other must all run at once."""
        return device.processors * (1 if self.merge == "wait" else 4)

    @classmethod
    def is_tested(cls) -> bool:
        """False for a Gluon loop under a release of Triton that it has not run with.

        Each of its variants is then compared with the portable loop before its first use.
        """
        return not cls.is_gluon or triton.__version__.startswith(_TESTED_RELEASES)

    @property
    def layout(self) -> KVLayout:
        return KV_LAYOUTS[self.kv_layout]

    @property
    def row_bytes(self) -> int:
        return CACHE_FORMATS[self.kv_format].row_bytes(Widths(self.latent, self.rope))

    @property
    def columns_per_word(self) -> int:
        """Latent columns in 16 bits of the cache."""
        return round(2 * self.latent / (self.row_bytes - self.rope_bytes))

    @property
    def rope_bytes(self) -> int:
        """The rope columns end a row."""
        if self.kv_format == "fp8_ds_mla":
            return 2 * self.rope
        return self.row_bytes * self.rope // (self.latent + self.rope)

    @property
    def acc_gain(self) -> float:
        """The loop's acc over the true sum of stored values times p."""
        return 1.0

    @property
    def start_cost(self) -> int:
        """Tiles that a program could attend to in the time that starting a second work item takes."""
        return 0

    @property
    def max_partials(self) -> int:
        """Of one sequence, and so the most programs of an m block."""
        return MAX_PARTIALS

    @property
    def merge_sizes(self) -> tuple[int, ...]:
        """The numbers of partials that the combine is compiled for. Each adds to the compile time."""
        return 2, 8, 32

    @property
    def merge_vectors(self) -> int:
        """Vectors that a program has in flight while combining."""
        return 1024

    @property
    def merges_spare(self) -> bool:
        """Whether a second form of each merge size, with twice the vectors, serves counts that are not that size."""
        return False

    @property
    def partial_type(self) -> tl.dtype:
        """A partial is a weighted mean of stored values. FP8's fit fp16; the others need more range than that has."""
        return tl.float16 if self.kv_format == "fp8" else tl.float32

    @property
    def partial_vector(self) -> int:
        """Columns in 16 bytes of a partial."""
        return 128 // self.partial_type.primitive_bitwidth

    @property
    def partial_run(self) -> int:
        """0 if a partial's columns are in order. Otherwise they lie as `wgmma` leaves them, a thread's 8 to a vector:

        column   | slab | warp: 3 bits | half | lane: 3 bits | run of this many |
        place    | warp | lane | slab | half | run |
        """
        return 0

    @property
    def partial_gain(self) -> float:
        """Partials are stored times this, which takes FP8's largest value, 448, near the top of fp16."""
        return 64.0 if self.kv_format == "fp8" else 1.0

    @property
    def cache_key(self) -> str:
        """Names this in Triton's disk cache, which would otherwise miss a change to what is reached through it."""
        names = [name for name in dir(self) if isinstance(getattr(type(self), name, None), property)]
        derived = [getattr(self, name) for name in names if name not in ("cache_key", "layout")]
        return f"{self} {derived} {[getattr(member, 'cache_key', member) for member in self.layout]}"
