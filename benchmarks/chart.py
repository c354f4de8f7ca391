"""Draw bench's reports: for each shape, our time and the fastest peer's, over the read floor."""

import argparse
import io
import statistics
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mixed_mla_cli.bench.report import Result, from_json, geomeans
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.files import Output

_TITLES = {  # of the groups that are drawn unless --series says otherwise
    "leaderboard": "The leaderboard's shapes",
    "narrow": "Serving, up to 32 query rows",
    "wide": "Serving, 64 to 256 query rows",
    "own": "Serving",
    "sparse": "Sparse decode",
}
_PEER_NAMES = {"flashinfer": "FlashInfer", "fa3": "FlashAttention 3", "flashmla": "FlashMLA"}
_COLOURS = ("#1f6fb2", "#b5bcc4")


def _bars(results: list[Result]) -> dict[str, list[float]]:
    """Both are over the floor of the cache that we read, so that they compare as times do."""
    first = results[0]
    formats = "/".join(dict.fromkeys(str(result.kv_format) for result in results))
    options = first.contestant.removeprefix(first.interface)
    times = {f"mixed-mla, {formats} cache{options}": [result.median_us for result in results]}
    fastest = geomeans(results)[first.series].get("peer", "")
    if peers := [peer for result in results for peer in result.peers if peer.name == fastest]:
        name = _PEER_NAMES.get(fastest.partition("-")[0], fastest)
        times[f"{name}, {peers[0].kv_format} cache"] = [peer.median_us for peer in peers]
    return {
        label: [us / result.floor_us for us, result in zip(some, results, strict=True) if us and result.floor_us]
        for label, some in times.items()
    }


def _draw_series(axes: Axes, results: list[Result]) -> None:
    bars = _bars(results)
    width = 0.8 / len(bars)
    for index, (label, ratios) in enumerate(bars.items()):
        ratios.append(statistics.geometric_mean(ratios))
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(ratios))]
        axes.bar_label(axes.bar(places, ratios, width, label=label, color=_COLOURS[index]), fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="read floor")
    shapes = [result.shape.replace("xnormal:", "x~").replace(" ", "\n", 1) for result in results]
    axes.set_xticks(range(len(results) + 1), [*shapes, "geomean"], fontsize=9)
    axes.set_ylabel("time / read floor")
    axes.margins(y=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=3, loc="upper left", frameon=False, fontsize=9)


def _chosen(series: dict[str, list[Result]], names: list[str] | None) -> dict[str, list[Result]]:
    """By title. Unless named: for each group, the first series on the FP8 cache, or else the first."""
    if unknown := [name for name in names or () if name not in series]:
        raise ValueError(f"--series: expected one of {list(series)}, got {unknown[0]!r}")
    if names:
        return {name: series[name] for name in names}
    panels = {}
    for group, title in _TITLES.items():
        if members := [results for results in series.values() if results[0].group == group]:
            preferred = "fp8_ds_mla" if group == "sparse" else "fp8"
            panels[title] = max(members, key=lambda results: results[0].kv_format == preferred)
    return panels or series


def draw(reports: list[Path], names: list[str] | None) -> Figure:
    """Only series whose shapes all passed are drawn. One in a later report replaces an earlier one of its name."""
    machines: set[str] = set()
    series: dict[str, list[Result]] = {}
    for path in reports:
        try:
            machine, results = from_json(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        machines.add(machine)
        series |= {name: [result for result in results if result.series == name] for name in geomeans(results)}
    if len(machines) > 1:
        raise ValueError(f"expected reports from one GPU, got {' and '.join(sorted(machines))}")
    if not (panels := _chosen(series, names)):
        raise ValueError("expected a series that passed its checks, got none")
    figure = Figure(figsize=(9, 0.4 + 2.7 * len(panels)), layout="constrained")
    figure.suptitle(f"{machines.pop()}: batch x tokens (~ is a mean), heads, queries. Lower is better", fontsize=11)
    for axes, (title, results) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        _draw_series(axes, results)
        axes.set_title(title, loc="left", fontsize=10)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+", help="what `mixed-mla bench --json` wrote")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    parser.add_argument("--series", action="append", help="draw this one, named as bench's geomeans are; may repeat")
    args = parser.parse_args(argv)
    try:
        if args.chart.suffix not in (".svg", ".png"):
            raise ValueError(f"chart: expected an .svg or .png file, got {args.chart}")
        output = Output("chart", args.chart, "an earlier chart", lambda content: b"Matplotlib" in content[:2000])
        image = io.BytesIO()  # small and repeatable, with names as plain text
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mixed-mla", "text.parse_math": False}):
            draw(args.reports, args.series).savefig(image, format=args.chart.suffix[1:], metadata={"Date": None})
        output.write(image.getvalue())
    except (CommandError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
