"""Rows: the settings of one backend for one shape."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True, kw_only=True)
class TritonRow:
    """The portable Triton kernel."""

    backend: ClassVar[str] = "triton"

    kv_format: str = "fp8"
    programs: int  # 1 to 4096: the batch is cut into this many equal shares
    tile: int = 64  # tokens a step: 16, 32, 64 or 128
    warps: int = 4  # 4 or 8
    stages: int = 2  # 1 to 4 tiles in flight
    merge: str = "last"  # who joins a cut sequence: its "last" program, a second "launch", or all after a "wait"
    math: str = "16-bit"  # or "fp8", which rounds Q and the softmax weights to FP8 and needs the FP8 cache


@dataclass(frozen=True, kw_only=True)
class HopperRow:
    """The Triton kernel with its inner loop for the H100 and H200."""

    backend: ClassVar[str] = "triton"

    kv_format: str = "fp8"
    programs: int  # 1 to 4096: the batch is cut into this many equal shares, or as many as run at once
    stages: int = 2  # 2 to 5 tiles of 64 tokens in flight


@dataclass(frozen=True, kw_only=True)
class TorchRow:
    """Plain torch."""

    backend: ClassVar[str] = "torch"

    kv_format: str = "fp8"


Row = TritonRow | HopperRow | TorchRow
