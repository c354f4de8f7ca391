"""Finding the fastest accurate row for one input."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from mixed_mla.rows import Row
from mixed_mla_cli.bench.timing import Stopwatch
from mixed_mla_cli.errors import CommandError, describe_error

_SCREENING_REPEATS = 5
_FINALISTS = 4
_LEAST_GAIN = 0.01  # times drift by about this much between runs, however steady they are within one


@dataclass
class Outcome:
    best: Row
    times: dict[Row, float]  # median microseconds of the finalists, and of the current row unless it was dropped
    tried: int
    dropped: dict[Row, str] = field(default_factory=dict)  # with the reason


def beats(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """Whether the median time falls by more than twice the standard error of the difference, and by 1%."""

    def standard_error(samples: Sequence[float]) -> float:
        lower, _, upper = statistics.quantiles(samples)
        return 0.93 * (upper - lower) / math.sqrt(len(samples))  # of a normal sample's median; outliers do not count

    noise = 2 * math.hypot(standard_error(challenger), standard_error(holder))
    return statistics.median(holder) - statistics.median(challenger) > max(
        noise, _LEAST_GAIN * statistics.median(holder)
    )


def search(
    current: Row,
    candidates: Sequence[Row],
    run_row: Callable[[Row], torch.Tensor],
    find_fault: Callable[[Row, torch.Tensor], str | None],
    stopwatch: Stopwatch,
    deadline: float,
) -> Outcome:
    """Screen the candidates briefly until `deadline`, then race the fastest few against the current row."""
    screened: dict[Row, float] = {}
    dropped: dict[Row, str] = {}
    for row in dict.fromkeys([current, *candidates]):
        if screened and time.monotonic() > deadline:
            break
        try:
            if fault := find_fault(row, run_row(row)):
                dropped[row] = fault
            else:
                call = functools.partial(run_row, row)
                screened[row] = statistics.median(stopwatch.once(call) for _ in range(_SCREENING_REPEATS))
        except Exception as error:  # such as too much shared memory, which shows only at launch
            dropped[row] = describe_error(error).partition("\n")[0]
    if not screened:
        raise CommandError(f"no row ran within the error bound; the current one gave {dropped[current]}")

    # Fresh samples, so that a lucky screening wins nothing; in turns, so that drift touches all alike.
    fastest = sorted(screened, key=screened.__getitem__)[:_FINALISTS]
    samples: dict[Row, list[float]] = {row: [] for row in screened if row in fastest or row == current}
    for _ in range(stopwatch.repeats):
        for row, times in samples.items():
            call = functools.partial(run_row, row)
            call()  # on an H100, following a different kernel costs 2 us, which would count against this row
            times.append(stopwatch.once(call))
    medians = {row: statistics.median(times) for row, times in samples.items()}
    best = min(medians, key=medians.__getitem__)
    if current in samples and not beats(samples[best], samples[current]):
        best = current
    return Outcome(best, medians, len(screened) + len(dropped), dropped)
