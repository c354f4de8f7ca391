"""Search for the fastest accurate row of each shape on this machine."""

import argparse
import functools
import time

import torch

from mixed_mla.api.competition import competition_problem
from mixed_mla.device import DeviceInfo, describe_device
from mixed_mla.heuristics.defaults import candidate_rows
from mixed_mla.rows import BACKENDS, Row, table_name_for
from mixed_mla.runtime.dispatch import unsupported_reason
from mixed_mla.runtime.meta import meta_problem
from mixed_mla_cli import options
from mixed_mla_cli.bench.timing import Stopwatch
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.options import whole_number
from mixed_mla_cli.project import PRIVATE_COPY, Input, Project, Submission, load_project
from mixed_mla_cli.tables import format_row
from mixed_mla_cli.tuning.search import Outcome, search
from mixed_mla_cli.workloads import RANKED_SHAPES, Workload, add_workload_options, chosen_workloads

_ERROR_BOUNDS = {"0.5": 0.005, "5": 0.05}  # of 16-bit rows, and of those that round Q or the weights to FP8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_project_options(parser)
    add_workload_options(parser, table_keys_only=True)
    add = parser.add_argument
    add("--budget", type=whole_number(1, 86400), default=300, metavar="SECONDS", help="for all shapes (default: 300)")
    add("--jobs", type=whole_number(1, 256), help="compiling processes (default: one a core, up to 16)")
    add("--repeats", type=whole_number(5, 10000), default=30, help="timed calls of each finalist (default: 30)")
    add("--max-error", choices=_ERROR_BOUNDS, help="in percent; 5 admits FP8 Q (default: 5 on AMD, otherwise 0.5)")
    add("--write", action="store_true", help="put the rows in configs.py")
    add("--verbose", action="store_true", help="list each finalist's time")


def _plan(
    project: Project, args: argparse.Namespace, workload: Workload, device_info: DeviceInfo, bound: float
) -> list[Row]:
    """The row that runs now, and then the others worth trying: all on one cache, and able to run here."""
    data = project.reference.with_cache(workload.generate(project, args.seed), args.kv_format)
    try:
        current = project.submission.choose_row(data)
    except ValueError as error:
        raise CommandError(str(error)) from error
    problem = competition_problem(data, current)
    # On a GPU, torch is never the fastest.
    backends = [args.backend] if args.backend else [current.backend] if device_info.arch == "cpu" else BACKENDS[:2]
    rows = [row for name in backends for row in candidate_rows(name, problem)]
    return [
        current,
        *(row for row in rows if row.error_bound <= bound and not (row.fault or unsupported_reason(problem, row))),
    ]


def _keep_compiled(
    plans: dict[Workload, list[Row]], device_info: DeviceInfo, jobs: int | None, deadline: float
) -> None:
    """Compile the rows' kernels, and drop the candidates whose kernels are not ready."""
    from mixed_mla.runtime.precompile import OUT_OF_TIME, precompile, variants_of  # needs Triton

    problems = {
        workload: meta_problem(workload.shape, rows[0].kv_format, device_info) for workload, rows in plans.items()
    }
    ranked = [(rank, problems[workload], row) for workload, rows in plans.items() for rank, row in enumerate(rows)]
    ranked.sort(key=lambda entry: entry[0])  # so that every shape has its likeliest rows if time runs out
    print(f"# Compiling the kernels of {len(ranked)} rows.", flush=True)
    failures = precompile([(problem, row) for _, problem, row in ranked], jobs, deadline)
    for variant, reason in failures.items():
        if reason != OUT_OF_TIME:
            print(f"# {variant} does not build: {reason}")
    if late := list(failures.values()).count(OUT_OF_TIME):
        print(f"# Out of compile time with {late} variants left; a second run carries on.")
    for workload, rows in plans.items():
        rows[1:] = [row for row in rows[1:] if failures.keys().isdisjoint(variants_of(problems[workload], row))]


def _search_shape(
    project: Project, data: Input, rows: list[Row], bound: float, stopwatch: Stopwatch, deadline: float
) -> Outcome:
    answer = project.reference.exact_attention(data, rows[0].kv_format)

    def find_fault(row: Row, output: torch.Tensor) -> str | None:
        error, limit = project.utils.relative_error(output, answer), min(row.error_bound, bound)
        return None if error <= limit else f"an error of {error:.2%}, over {limit:.1%}"

    return search(
        rows[0], rows[1:], functools.partial(project.submission.run_row, data), find_fault, stopwatch, deadline
    )


def _print_outcome(workload: Workload, rows: list[Row], outcome: Outcome, verbose: bool) -> None:
    for row, reason in outcome.dropped.items():
        print(f"    # dropped {format_row(row)}: {reason}")
    for row in sorted(outcome.times, key=outcome.times.__getitem__) if verbose else ():
        print(f"    # {outcome.times[row]:.1f} us: {format_row(row)}")
    was = outcome.times.get(rows[0])
    change = "kept" if outcome.best == rows[0] else f"was {was:.1f}" if was else "replaces a dropped row"
    note = f"{outcome.times[outcome.best]:.1f} us, {change}; tried {outcome.tried} of {len(set(rows))}"
    print(f"    {workload.shape[:2]}: {format_row(outcome.best)},  # {note}", flush=True)


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.budget
    project = load_project(args.dir)
    origin, submission = project.origin, Submission(project, None)
    if args.write:
        if project.table_path.parent == PRIVATE_COPY:
            raise CommandError(
                "--write: the installed copy of configs.py is not for editing; run in a checkout, or give --dir"
            )
        from mixed_mla_cli.tuning.table_edit import write_rows  # only this needs libcst
    submission.force(args.backend, args.kv_format)
    device = project.utils.get_device()
    device_info = describe_device(device)
    workloads = chosen_workloads(args, device, RANKED_SHAPES)
    if ragged := [workload.label for workload in workloads if workload.is_ragged or workload.shape[2:] != (16, 1)]:
        raise CommandError(f"--shapes: expected BATCHxLENGTH, as the table's keys are, got {ragged[0]}")
    gpu = table_name_for(device_info, tuple(project.configs.TABLES)) or device_info.name
    bound = _ERROR_BOUNDS[args.max_error or ("5" if device_info.is_amd else "0.5")]
    print(f"# {origin}", flush=True)

    plans = {workload: _plan(project, args, workload, device_info, bound) for workload in workloads}
    if device.type == "cuda" and args.backend != "torch":
        _keep_compiled(plans, device_info, args.jobs, deadline - args.budget / 3)

    stopwatch = Stopwatch(device, project.utils.clear_l2_cache_large, args.repeats)
    chosen = {}
    print(f'"{gpu}": {{')
    for done, (workload, rows) in enumerate(plans.items()):
        share = (deadline - time.monotonic()) / (len(plans) - done)
        data = project.reference.with_cache(workload.generate(project, args.seed), args.kv_format)
        outcome = _search_shape(project, data, rows, bound, stopwatch, time.monotonic() + share)
        _print_outcome(workload, rows, outcome, args.verbose)
        chosen[workload.shape[:2]] = outcome.best
    print("},")
    if args.write:
        listed = project.configs.TABLES.get(gpu, {})
        changed = {key: row for key, row in chosen.items() if row != listed.get(key)}
        if changed:
            write_rows(project.table_path, gpu, changed)
        print(f"# Rows changed in {project.table_path}: {len(changed)}.")
    return 0
