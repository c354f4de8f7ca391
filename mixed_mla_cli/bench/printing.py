"""`bench`'s results as lines of text."""

from mixed_mla_cli.bench.report import PeerResult, Result, geomeans
from mixed_mla_cli.bench.suites import PLAIN
from mixed_mla_cli.console import Column, Table

_FIGURES = ("error", "median us", "mean us", "host us", "GB/s", "floor us", "x floor", "speed-up")


def _figure(value: float | None, spec: str = ".1f") -> str:
    return "-" if value is None else format(value, spec)


def _ratio(dividend: float | None, divisor: float | None) -> str:
    return f"{dividend / divisor:.2f}" if dividend and divisor else "-"


class ResultTable:
    def __init__(self, title: str, shape_width: int) -> None:
        print(f"\n{title}")
        names = Column("shape", shape_width), Column("contestant", 24), Column("cache", 10)
        self._table = Table(*names, *(Column(title, 6, "right") for title in _FIGURES), Column(""))
        self._plain_us: dict[tuple[object, ...], float | None] = {}

    def add_peer(self, shape: str, peer: PeerResult) -> None:
        if peer.failure:
            self._table.add_row(shape, peer.name, peer.kv_format, f"failed: {peer.failure}", style="yellow")
        else:
            figures = _figure(peer.error, ".2%"), _figure(peer.median_us)
            self._table.add_row(shape, peer.name, peer.kv_format, *figures, style="dim")

    def _notes(self, result: Result) -> list[str]:
        notes = [f"over {result.peer.name}"] if result.peer and result.peer.median_us else []
        if result.below_floor:
            notes.append("BELOW THE READ FLOOR: were bytes skipped?")
        if result.uniform_us:
            notes.append(f"{_ratio(result.median_us, result.uniform_us)}x a uniform batch ({result.uniform_us:.1f} us)")
        settings = result.shape, result.kv_format, result.q_dtype, result.math, result.forced_row
        if result.interface == PLAIN:
            self._plain_us[settings] = result.median_us
        elif plain_us := self._plain_us.get(settings):
            notes.append(f"{_ratio(result.median_us, plain_us)}x the plain call")
        return notes

    def add(self, result: Result) -> None:
        names = result.shape, result.contestant, result.kv_format or result.forced_format or "-"
        if result.failure:
            return self._table.add_row(*names, f"FAIL: {result.failure}", style="red")
        self._table.add_row(
            *names,
            _figure(result.error, ".2%"),
            *map(_figure, (result.median_us, result.mean_us, result.host_us)),
            _figure(result.gb_per_s, ".4g"),
            _figure(result.floor_us),
            _ratio(result.median_us, result.floor_us),
            _ratio(result.peer.median_us if result.peer else None, result.median_us),
            "; ".join(self._notes(result)),
        )


def print_geomeans(results: list[Result]) -> None:
    formats = {peer.name: peer.kv_format for result in results for peer in result.peers}
    caches = {result.series: result.kv_format for result in results}
    print()
    for series, times in geomeans(results).items():
        median, peers = times["median_us"], times.get("peers_us", {})
        line = f"Geomean, {series}: {median:.1f} us (of the means, {times['mean_us']:.1f})"
        if "floor_us" in times:
            line += f", {median / times['floor_us']:.3f}x the read floor ({times['floor_us']:.1f} us)"
        alike = min((name for name in peers if formats[name] == caches[series]), key=peers.get, default=None)
        for name, title in ({alike: "fastest on this cache"} | {times.get("peer"): "fastest peer"}).items():
            if name:
                line += f", {peers[name] / median:.3f}x as fast as {name} ({peers[name]:.1f} us, the {title})"
        print(line)
