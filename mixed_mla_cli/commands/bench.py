"""Check and time a submission or the library, beside the read floor and the installed peers."""

import argparse
import contextlib
import itertools
import multiprocessing
import sys
import time
from pathlib import Path

import torch

import mixed_mla
from mixed_mla.rows import ROW_TYPES, Row, check_row
from mixed_mla_cli import options
from mixed_mla_cli.bench import report, suites
from mixed_mla_cli.bench.contest import Bench, Contest, DeviceLost
from mixed_mla_cli.bench.peers import PEERS
from mixed_mla_cli.bench.printing import ResultTable, print_geomeans
from mixed_mla_cli.bench.report import Result
from mixed_mla_cli.bench.suites import SERVING_GROUPS, SUITES, Case, Group
from mixed_mla_cli.console import progress
from mixed_mla_cli.errors import CommandError, describe_error
from mixed_mla_cli.files import Output
from mixed_mla_cli.options import list_of, one_of, whole_number
from mixed_mla_cli.project import Submission, load_project
from mixed_mla_cli.workloads import add_workload_options, chosen_workloads

INTERFACES = ("custom_kernel", "decode", "decode_paged", "graph")
_DEFAULTS = {"interface": ["custom_kernel"], "q_dtype": ["bf16"], "math": ["16-bit"], "layers": 8, "topk": 2048}
_SUITE_OF = {"file": "leaderboard", "interface": "leaderboard", "topk": "sparse"}
_SUITE_OF |= dict.fromkeys(("group", "layers", "between_layers"), "serving")


def _parse_row(text: str) -> Row:
    try:
        row = eval(text, {"__builtins__": {}, **ROW_TYPES})
        check_row(row)
    except Exception as error:
        wanted = "a row as in configs.py, such as TritonRow(programs=128)"
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}: {describe_error(error)}") from error
    return row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file_argument(parser)
    options.add_project_options(parser, several_formats=True)
    add_workload_options(parser)
    add = parser.add_argument

    def add_list(option: str, names: tuple[str, ...], default: str) -> None:
        add(option, type=list_of(one_of(names)), metavar="LIST", help=f"any of {','.join(names)} (default: {default})")

    add_list("--suite", SUITES, "leaderboard")
    add_list("--interface", INTERFACES, "custom_kernel")
    add_list("--group", tuple(SERVING_GROUPS), "all of the serving suite's but forms")
    add_list("--q-dtype", ("bf16", "fp8"), "bf16")
    add_list("--math", ("16-bit", "fp8"), "16-bit")
    add_list("--peers", tuple(peer.name for peer in PEERS), "all that are installed")
    add("--no-peer", action="store_true", help="leave out every peer")
    add("--row", type=_parse_row, action="append", help="time the library with this row; may be given again")
    add("--page-size", type=list_of(whole_number(1, 4096)), default=[64], help="of our paged caches (default: 64)")
    add("--layers", type=whole_number(1, 128), help="in the serving suite's graph (default: 8)")
    add("--between-layers", action="store_true", help="put a small unrelated kernel before each of them")
    add("--topk", type=whole_number(1, 65536), help="slots a query in the sparse suite (default: 2048)")
    add("--repeats", type=whole_number(1, 10000), help="timings a figure (default: 30; serving 15; on a CPU 5)")
    add("--json", type=Path, metavar="PATH", help="write every figure here")
    parser.set_defaults(suite=["leaderboard"])


def _settle_options(args: argparse.Namespace) -> None:
    """Refuse an option that would do nothing, and fill in the defaults."""
    for name, suite in _SUITE_OF.items():
        if getattr(args, name) and suite not in args.suite:
            option = "FILE" if name == "file" else f"--{name.replace('_', '-')}"
            raise CommandError(f"{option}: expected --suite {suite}, got {','.join(args.suite)}")
    uses_library = args.suite != ["leaderboard"] or args.interface not in (None, ["custom_kernel"])
    if args.file and uses_library:
        got = ",".join(args.interface or args.suite)
        raise CommandError(f"--interface: expected custom_kernel alone, since FILE was given, got {got}")
    for option, value in (("--q-dtype", args.q_dtype), ("--math", args.math), ("--row", args.row)):
        if value and not uses_library:
            raise CommandError(f"{option}: expected --suite or --interface to name a library call, got custom_kernel")
    for name, default in _DEFAULTS.items():
        setattr(args, name, getattr(args, name) or default)
    if "graph" in args.interface and not torch.cuda.is_available():
        raise CommandError("--interface: graph needs a GPU, and torch sees none")


def _groups(args: argparse.Namespace, suite: str, device: torch.device) -> list[Group]:
    if suite != "serving":
        return [suites.SPARSE_GROUP if suite == "sparse" else suites.LEADERBOARD_GROUP]
    if not args.group and (args.shapes or device.type != "cuda"):
        return [suites.OWN_GROUP]
    return [SERVING_GROUPS[name] for name in args.group or suites.DEFAULT_SERVING_GROUPS]


def _cases(args: argparse.Namespace, device: torch.device) -> list[Case]:
    return [
        Case(suite, group, workload, args.topk if suite == "sparse" else 0)
        for suite in args.suite
        for group in _groups(args, suite, device)
        for workload in chosen_workloads(args, device, group.shapes)
    ]


def _set_up(args: argparse.Namespace) -> Bench:
    project, submission = load_project(args.dir), None
    if "leaderboard" in args.suite and "custom_kernel" in args.interface:
        submission = Submission(project, args.file)
        submission.force(args.backend, args.kv_format[0])
    bench = Bench(args, project, submission)
    if absent := [name for name in args.peers or () if all(peer.name != name for peer in bench.peers)]:
        raise CommandError(f"--peers: expected peers that are installed and run on this device, got {absent[0]}")
    return bench


def _compile(bench: Bench, cases: list[Case]) -> None:
    from mixed_mla.runtime.precompile import precompile  # needs Triton

    start, pairs = time.monotonic(), [pair for case in cases for pair in Contest(bench, case).rows_to_compile()]
    try:
        for variant, reason in precompile(pairs).items():  # each fails again in its turn, alone
            print(f"{variant} does not build: {reason}")
    except Exception as error:  # as does a row that cannot be planned
        print(f"Compiling ahead stopped: {describe_error(error)}")
    print(f"Compiled in {time.monotonic() - start:.0f} s.", flush=True)


def _title(bench: Bench, case: Case) -> str:
    args = bench.args
    if case.suite == "serving":
        layers = f"{args.layers} layers" + " in one graph" * (bench.device.type == "cuda")
        return f"Serving, {case.group.name}: {layers}" + ", each after an unrelated kernel" * args.between_layers
    return f"Sparse: {args.topk:,} slots a query" if case.topk else "Leaderboard"


def _measure(bench: Bench, cases: list[Case], results: list[Result], output: Output | None) -> int:
    args, names = bench.args, ("backend", "seed", "layers", "between_layers", "topk")
    settings = {name: getattr(args, name) for name in names} | {"repeats": bench.repeats(args.suite[0])}
    done, width = 0, max(len(case.workload.label) for case in cases)
    try:
        with progress("Timing", len(cases)) as advance:
            for _, members in itertools.groupby(cases, lambda case: case.group):
                table = ResultTable(_title(bench, cases[done]), width)
                for case in members:
                    measured = []
                    for result in Contest(bench, case).run():
                        if isinstance(result, Result):
                            measured.append(result)
                            table.add(result)
                        else:
                            table.add_peer(case.workload.label, result)
                    results, done = results + measured, done + 1
                    if output and (output.is_replaceable or done == len(cases)):  # an interrupted run keeps its part
                        output.write(report.to_json(bench.device_info, settings, results))
                    torch.cuda.empty_cache()  # of the graphs' pools, which a later capture could not free
                    advance()
    except DeviceLost as lost:
        (group, name), reason = lost.args
        print(f"{name} is out of {group}, since {reason}. A new process carries on.", flush=True)
        state = args, cases[done:], results, bench.retired | {(group, name): reason}
        successor = multiprocessing.get_context("spawn").Process(target=_carry_on, args=state)
        successor.start()
        successor.join()
        return 0 if successor.exitcode == 0 else 1
    print_geomeans(results)
    return int(any(result.failure for result in results))


def _output(args: argparse.Namespace) -> Output | None:
    return args.json and Output("--json", args.json, "an earlier report", report.is_report)


def _carry_on(
    args: argparse.Namespace, cases: list[Case], results: list[Result], retired: dict[tuple[str, str], str]
) -> None:
    bench, output = _set_up(args), _output(args)
    bench.retired = retired
    with output.reporting() if output else contextlib.nullcontext():
        sys.exit(_measure(bench, cases, results, output))


def run(args: argparse.Namespace) -> int:
    _settle_options(args)
    output = _output(args)
    with output.reporting() if output else contextlib.nullcontext():
        bench = _set_up(args)
        cases = _cases(args, bench.device)
        print(bench.submission.origin if bench.submission else f"Library: {Path(mixed_mla.__file__).parent}")
        peers = ", ".join(peer.name for peer in bench.peers if any(map(peer.runs, cases))) or "none"
        print(f"Device: {bench.device_info.name}. Peers: {peers}. Shapes: {len(cases)}.", flush=True)
        if bench.device.type == "cuda":
            _compile(bench, cases)
        return _measure(bench, cases, [], output)
