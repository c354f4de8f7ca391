"""What `bench` measured, as lines of text and as JSON. Times are in microseconds."""

import datetime
import json
import math
import platform
import statistics
import sys
from dataclasses import asdict, dataclass
from typing import Any

from mixed_mla.device import DeviceInfo


@dataclass
class PeerResult:
    name: str
    kv_format: str
    median_us: float | None = None
    error: float | None = None
    failure: str | None = None


@dataclass
class Result:
    shape: str
    batch: int
    tokens: int
    heads: int
    q_len: int
    interface: str
    forced_format: str | None
    failure: str | None = None  # if set, nothing was timed
    kv_format: str | None = None
    row: str | None = None
    error: float | None = None  # relative L2 against float64 on the same cache
    median_us: float = math.nan
    mean_us: float = math.nan
    host_us: float = math.nan
    gb_per_s: float = math.nan
    floor_us: float = math.nan
    evict_first_floor_us: float = math.nan
    below_floor: bool = False
    uniform_us: float | None = None  # for a ragged batch: a uniform one of the same total
    peer: PeerResult | None = None

    @property
    def series(self) -> str:
        return f"{self.interface} {self.forced_format or ''}".strip()

    @property
    def peer_us(self) -> float | None:
        return self.peer.median_us if self.peer else None


_LINE = "{:<24} {:<16} {:<6} {:>6} {:>9} {:>9} {:>7} {:>6} {:>8} {:>7} {:>8} {:>6}  {}"
HEADER = _LINE.format(
    "shape", "interface", "cache", "error", "median us", "mean us", "host us", "GB/s", "floor us", "x floor", "peer us",
    "x peer", "",
).rstrip()  # fmt: skip


def format_result(result: Result) -> str:
    if result.failure:
        return f"{result.shape:<24} {result.interface:<16} FAIL: {result.failure}"
    notes = []
    if result.below_floor:
        notes.append("BELOW THE READ FLOOR: were bytes skipped?")
    if result.uniform_us:
        notes.append(f"{result.median_us / result.uniform_us:.2f}x a uniform batch ({result.uniform_us:.1f} us)")
    if result.peer and result.peer.failure:
        notes.append(f"{result.peer.name} failed: {result.peer.failure}")
    return _LINE.format(
        result.shape,
        result.interface,
        result.kv_format,
        f"{result.error:.2%}",
        f"{result.median_us:.1f}",
        f"{result.mean_us:.1f}",
        f"{result.host_us:.1f}",
        f"{result.gb_per_s:.4g}",
        f"{result.floor_us:.1f}",
        f"{result.median_us / result.floor_us:.2f}",
        f"{result.peer_us:.1f}" if result.peer_us else "-",
        f"{result.median_us / result.peer_us:.2f}" if result.peer_us else "-",
        "; ".join(notes),
    ).rstrip()


def geomeans(results: list[Result]) -> dict[str, dict[str, float]]:
    """For each interface and format. A geomean is left out unless every shape has its figure."""
    summary = {}
    for series in dict.fromkeys(result.series for result in results):
        members = [result for result in results if result.series == series]
        if not any(result.failure for result in members):
            fields = ("median_us", "mean_us", "floor_us", "evict_first_floor_us", "peer_us")
            columns = {field: [getattr(result, field) for result in members] for field in fields}
            summary[series] = {field: statistics.geometric_mean(us) for field, us in columns.items() if all(us)}
    return summary


def format_geomean(series: str, times: dict[str, float]) -> str:
    median = times["median_us"]
    ratios = [
        f"{median / times[field]:.3f}x {name} ({times[field]:.1f} us)"
        for field, name in (("floor_us", "the read floor"), ("peer_us", "the peer"))
        if field in times
    ]
    return f"Geomean, {series}: {median:.1f} us (of the means, {times['mean_us']:.1f}), {', '.join(ratios)}"


def is_report(content: bytes) -> bool:
    try:
        report = json.loads(content)
    except ValueError:
        return False
    return isinstance(report, dict) and report.keys() >= {"machine", "versions", "results", "geomeans"}


def to_json(device_info: DeviceInfo, settings: dict[str, Any], results: list[Result]) -> bytes:
    modules = [name for name in ("torch", "triton", "flashinfer", "aiter") if name in sys.modules]
    versions = {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in modules}
    report: dict[str, Any] = {
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "machine": {"name": device_info.name, "arch": device_info.arch, "processors": device_info.processors},
        "versions": {"python": platform.python_version(), **versions},
        **settings,
        "results": [asdict(result, dict_factory=_without_nan) | {"series": result.series} for result in results],
        "geomeans": geomeans(results),
    }
    return json.dumps(report, indent=1).encode() + b"\n"


def _without_nan(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has neither NaN nor infinity."""
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}
