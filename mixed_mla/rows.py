"""Rows: the settings of one backend for one shape, and the tables that list them."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, get_args

from mixed_mla.device import DeviceInfo
from mixed_mla.formats.registry import KV_FORMATS

BACKENDS = ("aiter", "triton", "torch")  # in the order in which they fall back


@dataclass(frozen=True, kw_only=True)
class _RowBase:
    """A row accepts any values when made, so that `check_row` can refuse it later, knowing its place in a table."""

    backend: ClassVar[str]
    allowed: ClassVar[dict[str, Sequence[object]]]

    kv_format: str = "fp8"

    def _fp8_field(self) -> str | None:
        """The field that has Q and the softmax weights rounded to FP8, if one does."""
        return None

    @property
    def error_bound(self) -> float:
        """The largest relative L2 error against float64 on the same stored cache, on the competition's inputs."""
        return 0.05 if self._fp8_field() else 0.005

    @functools.cached_property
    def fault(self) -> str | None:
        """What is wrong with the first bad field, if there is one."""
        for field in fields(self):
            value, allowed = getattr(self, field.name), self.allowed[field.name]
            if value is None and field.default is None:
                continue
            if type(value) is not type(allowed[0]) or value not in allowed:
                span = isinstance(allowed, range)
                wanted = f"an int from {allowed[0]} to {allowed[-1]}" if span else f"one of {allowed}"
                return f"{field.name} must be {wanted}, got {value!r}"
        if self._fp8_field() and self.kv_format != "fp8":
            return f"{self._fp8_field()}='fp8' needs kv_format='fp8', got {self.kv_format!r}"
        return None


@dataclass(frozen=True, kw_only=True)
class AiterPersistentRow(_RowBase):
    """aiter's persistent kernels, which follow a cached plan."""

    backend: ClassVar[str] = "aiter"
    allowed: ClassVar[dict[str, Sequence[object]]] = {
        "kv_format": ("bf16", "fp8"),
        "q_format": ("bf16", "fp8"),
        "splits": range(1, 257),
        "fast_mode": (True, False),
    }

    q_format: str = "bf16"  # "fp8" is the faster kernel, but Q must be quantised first
    splits: int | None = None  # at most batch x splits CUs get work; None allows all
    fast_mode: bool = True  # the planner fills the CUs in turn, or (False) cuts each sequence evenly

    def _fp8_field(self) -> str | None:
        return "q_format" if self.q_format == "fp8" else None


@dataclass(frozen=True, kw_only=True)
class AiterSplitRow(_RowBase):
    """aiter's non-persistent kernels, which need no plan. Q takes the cache's format, as no mixed kernel exists."""

    backend: ClassVar[str] = "aiter"
    # One split takes a different route through aiter, which is reported to give wrong results.
    allowed: ClassVar[dict[str, Sequence[object]]] = {"kv_format": ("bf16", "fp8"), "splits": range(2, 257)}

    splits: int  # pieces of each sequence, fewer where they would be under 128 tokens

    @property
    def q_format(self) -> str:
        return self.kv_format

    def _fp8_field(self) -> str | None:
        return "kv_format" if self.kv_format == "fp8" else None


@dataclass(frozen=True, kw_only=True)
class TritonRow(_RowBase):
    """The portable main loop."""

    backend: ClassVar[str] = "triton"
    allowed: ClassVar[dict[str, Sequence[object]]] = {
        "kv_format": KV_FORMATS,
        "programs": range(1, 4097),
        "tile": (16, 32, 64, 128),
        "warps": (4, 8),
        "stages": range(1, 5),
        "merge": ("last", "launch", "wait"),
        "math": ("16-bit", "fp8"),
    }

    programs: int  # the most that the scheduler divides the batch among
    tile: int = 64  # tokens a step
    warps: int = 4
    stages: int = 2  # tiles in flight
    merge: str = "last"  # who combines a split sequence: its "last" program, a second "launch", or all after a "wait"
    math: str = "16-bit"  # or "fp8", which rounds Q and the softmax weights to FP8 and needs the FP8 cache

    def _fp8_field(self) -> str | None:
        return "math" if self.math == "fp8" else None


@dataclass(frozen=True, kw_only=True)
class HopperRow(_RowBase):
    """The main loops for the H100 and H200. An SM runs one program, or two with 16 query rows on a ragged cache."""

    backend: ClassVar[str] = "triton"
    allowed: ClassVar[dict[str, Sequence[object]]] = {
        "kv_format": KV_FORMATS,
        "programs": range(1, 4097),
        "stages": range(2, 6),
        "block_m": (16, 32, 64),
        "math": ("16-bit", "fp8"),
    }

    programs: int  # the batch is cut into this many equal shares, or as many as run at once
    stages: int = 2  # tiles of 64 tokens in flight, or as many as fit
    block_m: int | None = None  # query rows (tokens x heads) a program; None takes as many as a sequence has
    math: str = "16-bit"  # or "fp8", which rounds Q to FP8 and needs the FP8 cache

    def _fp8_field(self) -> str | None:
        return "math" if self.math == "fp8" else None


@dataclass(frozen=True, kw_only=True)
class CDNA4Row(_RowBase):
    """The main loop for the MI350X and MI355X."""

    backend: ClassVar[str] = "triton"
    allowed: ClassVar[dict[str, Sequence[object]]] = {
        "kv_format": ("fp8", "mxfp4"),
        "programs": range(1, 4097),
        "merge": ("last", "launch"),
    }

    programs: int  # as for TritonRow
    merge: str = "last"


@dataclass(frozen=True, kw_only=True)
class TorchRow(_RowBase):
    """Plain torch."""

    backend: ClassVar[str] = "torch"
    allowed: ClassVar[dict[str, Sequence[object]]] = {"kv_format": KV_FORMATS}


AiterRow = AiterPersistentRow | AiterSplitRow
Row = AiterPersistentRow | AiterSplitRow | TritonRow | HopperRow | CDNA4Row | TorchRow
ROW_TYPES: dict[str, type[Row]] = {kind.__name__: kind for kind in get_args(Row)}


def check_row(row: object, where: str = "row") -> None:
    """Refuse anything but a valid row, naming `where` it came from and the bad field."""
    if not isinstance(row, _RowBase):
        raise TypeError(f"{where} must be one of {', '.join(ROW_TYPES)}, got {row!r}")
    if row.fault:
        raise ValueError(f"{where}: {type(row).__name__}.{row.fault}")


def check_tables(tables: Mapping[str, Mapping[tuple[int, int], object]]) -> None:
    """Refuse a bad key or row, naming its place in `tables`."""
    for gpu, table in tables.items():
        if not isinstance(gpu, str) or not gpu or not isinstance(table, Mapping):
            raise TypeError(f"TABLES must map a GPU's name to a dict of rows, got {gpu!r}: {table!r}")
        for key, row in table.items():
            if not (isinstance(key, tuple) and len(key) == 2 and all(type(n) is int and n > 0 for n in key)):
                raise ValueError(f"TABLES[{gpu!r}]: a key must be (batch, kv_len), both positive ints, got {key!r}")
            check_row(row, f"TABLES[{gpu!r}][{key}]")


@functools.lru_cache(maxsize=16)
def table_name_for(device_info: DeviceInfo, names: tuple[str, ...]) -> str | None:
    """The first of `names` that is a word in the machine's name."""
    for name in names:
        if re.search(rf"\b{re.escape(name)}\b", device_info.name):
            return name
    # Some drivers report only "AMD Radeon Graphics".
    return "MI355X" if device_info.arch == "gfx950" and "MI355X" in names else None
