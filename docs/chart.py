"""Draw time over the read floor for each shape, beside the peer: python docs/chart.py BENCH.json CHART.svg"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_PEER_NAMES = {"flashinfer": "FlashInfer"}


def _draw_series(axes: Axes, results: list[dict[str, Any]]) -> None:
    """Both bars are over the floor of the cache that we read, so that they compare as times do."""
    formats = "/".join(dict.fromkeys(result["kv_format"] for result in results))
    bars = {f"mixed-mla, {formats} cache": [result["median_us"] / result["floor_us"] for result in results]}
    peers = [result["peer"] for result in results]
    if all(peer and peer["median_us"] for peer in peers):
        label = f"{_PEER_NAMES.get(peers[0]['name'], peers[0]['name'])}, {peers[0]['kv_format']} cache"
        bars[label] = [result["peer"]["median_us"] / result["floor_us"] for result in results]
    width = 0.8 / len(bars)
    for index, ((label, ratios), colour) in enumerate(zip(bars.items(), ("#1f6fb2", "#b5bcc4"), strict=False)):
        ratios.append(statistics.geometric_mean(ratios))
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(ratios))]
        axes.bar_label(axes.bar(places, ratios, width, label=label, color=colour), fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label=f"{formats} read floor")
    axes.set_xticks(range(len(results) + 1), [*(result["shape"] for result in results), "geomean"], fontsize=9)
    axes.set_ylabel("time / read floor")
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title=None, ncols=3, loc="upper left", frameon=False, fontsize=9)


def draw(report: dict[str, Any]) -> Figure:
    """One panel for each interface and format whose shapes all passed."""
    names = list(report["geomeans"])
    if not names:
        raise ValueError("no series passed its checks")
    figure = Figure(figsize=(9, 0.4 + 2.9 * len(names)), layout="constrained")
    figure.suptitle(f"{report['machine']['name']}, batch x tokens (lower is better)")
    for axes, name in zip(figure.subplots(len(names), squeeze=False)[:, 0], names, strict=True):
        _draw_series(axes, [result for result in report["results"] if result["series"] == name])
        if len(names) > 1:
            axes.set_title(name, loc="left", fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="what `mixed-mla bench --json` wrote")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    try:
        figure = draw(json.loads(args.report.read_bytes()))
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mixed-mla"}):  # small, and repeatable
            figure.savefig(args.chart, metadata={"Date": None})
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot draw {args.report}, which should be bench's JSON: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
