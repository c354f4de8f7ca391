"""What `bench` measured, and its JSON. Times are in microseconds, for one call."""

import datetime
import json
import math
import platform
import statistics
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

from mixed_mla.device import DeviceInfo

VERSION = 2  # has every field of version 1, which had no number and only the leaderboard's suite, with one peer
_PACKAGES = ("mixed_mla", "torch", "triton", "sgl_kernel", "flashinfer", "aiter")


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
    suite: str = "leaderboard"
    group: str = "leaderboard"
    q_dtype: str = "bf16"
    math: str = "16-bit"
    forced_row: str | None = None
    failure: str | None = None  # if set, no time counts
    kv_format: str | None = None
    row: str | None = None
    error: float | None = None  # relative L2 against float64, on the same cache and the Q that was passed
    median_us: float | None = None
    mean_us: float | None = None
    host_us: float | None = None
    gb_per_s: float | None = None
    floor_us: float | None = None
    evict_first_floor_us: float | None = None
    below_floor: bool = False
    uniform_us: float | None = None  # for a ragged batch: a uniform one of the same total
    peers: list[PeerResult] = field(default_factory=list)

    @property
    def contestant(self) -> str:
        """All that tells it from the shape's other results, but for the cache."""
        options = ["fp8 Q" * (self.q_dtype == "fp8"), "fp8 math" * (self.math == "fp8"), self.forced_row]
        return ", ".join(filter(None, [self.interface, *options]))

    @property
    def series(self) -> str:
        name = f"{self.interface} {self.forced_format or ''}".strip() + self.contestant.removeprefix(self.interface)
        return name if self.suite == "leaderboard" else f"{self.group}: {name}"

    @property
    def peer(self) -> PeerResult | None:
        """The fastest."""
        return min(self.peers, key=lambda peer: peer.median_us or math.inf, default=None)


def _geomeans_of(members: list[Result]) -> dict[str, Any]:
    names = ("median_us", "mean_us", "floor_us", "evict_first_floor_us")
    own = {name: [getattr(result, name) for result in members] for name in names}
    by_shape = [{peer.name: peer.median_us for peer in result.peers} for result in members]
    peers = {name: [times.get(name) for times in by_shape] for name in by_shape[0]}
    summary: dict[str, Any] = {name: statistics.geometric_mean(us) for name, us in own.items() if all(us)}
    if peers_us := {name: statistics.geometric_mean(filter(None, us)) for name, us in peers.items() if all(us)}:
        fastest = min(peers_us, key=peers_us.__getitem__)
        summary |= {"peer": fastest, "peer_us": peers_us[fastest], "peers_us": peers_us}
    return summary


def geomeans(results: list[Result]) -> dict[str, dict[str, Any]]:
    """For each series. A geomean is left out unless every shape has its figure."""
    by_series: dict[str, list[Result]] = {}
    for result in results:
        by_series.setdefault(result.series, []).append(result)
    return {name: _geomeans_of(some) for name, some in by_series.items() if not any(one.failure for one in some)}


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has neither NaN nor infinity."""
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}


def _record(result: Result) -> dict[str, Any]:
    peer = result.peer and asdict(result.peer, dict_factory=_finite)
    return asdict(result, dict_factory=_finite) | {"peer": peer, "series": result.series}


def to_json(device_info: DeviceInfo, settings: dict[str, Any], results: list[Result]) -> bytes:
    modules = [name for name in _PACKAGES if name in sys.modules]
    versions = {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in modules}
    report = {
        "version": VERSION,
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "machine": device_info._asdict(),
        "versions": {"python": platform.python_version(), **versions},
        **settings,
        "results": list(map(_record, results)),
        "geomeans": geomeans(results),
    }
    return json.dumps(report, indent=1).encode() + b"\n"


def from_json(content: bytes) -> tuple[str, list[Result]]:
    """The machine's name and the results, from a report of any version. Raises ValueError for anything else."""
    try:
        report = json.loads(content)
        if report.get("version", 1) > VERSION:
            raise ValueError(f"expected a report of version {VERSION} or older, got {report['version']}")
        results = []
        for record in report["results"]:
            peers = record.get("peers") or filter(None, [record["peer"]])
            stored = {name: value for name, value in record.items() if name not in ("peer", "peers", "series")}
            results.append(Result(**stored, peers=[PeerResult(**peer) for peer in peers]))
        return report["machine"]["name"], results
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"expected a report of bench's, got other JSON ({type(error).__name__}: {error})") from error


def is_report(content: bytes) -> bool:
    try:
        from_json(content)
    except ValueError:
        return False
    return True
