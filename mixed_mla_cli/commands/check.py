"""Run a submission against float64 attention, and see that it skips no token."""

import argparse
import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mixed_mla.device import describe_device
from mixed_mla_cli import options
from mixed_mla_cli.bundling.runner import remark_on_triton
from mixed_mla_cli.console import Column, Table, progress
from mixed_mla_cli.emulator import TARGETS, EmulationError, Gpu, emulating, tensors_on_gpu
from mixed_mla_cli.errors import CommandError, describe_error
from mixed_mla_cli.probes import probe_tokens, probes_needed
from mixed_mla_cli.project import Input, Project, Submission, accuracy_of, load_project
from mixed_mla_cli.sources import imports
from mixed_mla_cli.workloads import Workload, add_workload_options, chosen_workloads, parse_workloads

TEST_SHAPES = "4x1024,32x1024,64x8192,256x8192"  # those of the leaderboard's test mode
EMULATED_SHAPES = "4x1024,32x1024,4x8192"  # its three smallest
_MAX_HAZARDS_SHOWN = 8


class _Fault(Exception):
    """Why a shape failed."""


@dataclass
class _Outcome:
    """Filled in as far as the check gets."""

    backend: str = "-"
    kv_format: str = "-"
    error: str = "-"
    probed: str = "-"
    verdict: str = "pass"
    details: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file_argument(parser)
    options.add_project_options(parser)
    add_workload_options(parser)
    parser.add_argument(
        "--probes",
        type=options.whole_number(1, 65536),
        default=512,
        help="most calls a shape that look for skipped tokens; each covers 512 of every sequence (default: 512)",
    )
    parser.add_argument("--target", choices=TARGETS, help="compile for this GPU, and run its machine code on the CPU")
    parser.add_argument("--aiter", type=Path, metavar="CHECKOUT", help="with --target, run aiter's kernels from here")


def _describe_launches(gpu: Gpu) -> list[str]:
    lines = []
    for launch in gpu.launches:
        counts = launch.instructions()
        workgroups, waves = counts.shape
        lines.append(f"{launch.name}: {workgroups} x {waves} waves of at most {counts.max(initial=0):,} instructions")
    return lines or ["no kernel was launched, so nothing was emulated"]


def _watched(submission: Submission, gpu: Gpu | None, outcome: _Outcome, advance: Callable[..., None]) -> Callable:
    """`custom_kernel`, stopping at a hazard, or at something that could not be emulated."""

    def custom_kernel(data: Input) -> torch.Tensor:
        if gpu is None:
            out = submission.module.custom_kernel(data)
            advance()
            return out
        gpu.launches.clear()
        try:
            with tensors_on_gpu(True):
                out = submission.module.custom_kernel(data)
        finally:
            gpu.raise_kept_error()
        advance()
        outcome.details = outcome.details or _describe_launches(gpu)
        if hazards := [f"{launch.name}: {hazard}" for launch in gpu.launches for hazard in launch.hazards]:
            outcome.details = hazards[:_MAX_HAZARDS_SHOWN]
            kinds = ", ".join(dict.fromkeys(hazard.kind for hazard in gpu.hazards))
            raise _Fault(f"{kinds} at {len(hazards)} of the kernels' instructions")
        return out

    return custom_kernel


def _probe(custom_kernel: Callable, data: Input, calls: int, outcome: _Outcome) -> None:
    coverage, tokens = probe_tokens(custom_kernel, data, calls), len(data[1]["bf16"])
    outcome.probed = f"{coverage.probed} of {tokens}"
    for complaint, faulty in (("skipped", coverage.skipped), ("gave a wrong weight to", coverage.misweighted)):
        if faulty:
            sequence, position = faulty[0]
            raise _Fault(
                f"{complaint} {len(faulty)} of the probed tokens, first token {position} of sequence {sequence}"
            )
    if coverage.probed < tokens:
        outcome.verdict = f"partial: probing every token takes --probes {probes_needed(data)}"


def _check(
    project: Project, submission: Submission, workload: Workload, gpu: Gpu | None, args: argparse.Namespace
) -> _Outcome:
    outcome = _Outcome()
    try:
        data = project.reference.with_cache(workload.generate(project, args.seed), args.kv_format)
        probes = min(args.probes, probes_needed(data))
        with progress(workload.label, 1 + probes) as advance:
            if gpu:
                gpu.on_progress = lambda: advance(0)  # a call can take a while
            with tensors_on_gpu(True):
                custom_kernel, row = _watched(submission, gpu, outcome, advance), submission.row_for(data)
            outcome.backend = row.backend if row else "-"
            verdict = project.reference.judge(data, custom_kernel(copy.deepcopy(data)), *accuracy_of(row))
            if verdict.kv_format:
                outcome.kv_format, outcome.error = verdict.kv_format, f"{verdict.error:.2%}"
            if not verdict.passed:
                raise _Fault(verdict.message)
            _probe(custom_kernel, data, probes, outcome)
    except EmulationError:
        raise
    except Exception as error:  # a submission may raise anything, and the other shapes still count
        _refuse_if_aiter_is_missing(error, args)
        outcome.verdict = f"FAIL: {error if isinstance(error, _Fault) else describe_error(error)}"
    return outcome


def _refuse_if_aiter_is_missing(error: BaseException | None, args: argparse.Namespace) -> None:
    if args.target and isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "aiter":
        reason = "which the emulator does not model" if args.aiter else "so give --aiter CHECKOUT"
        raise CommandError(f"the submission imports {error.name}, {reason}") from error


def _load(project: Project, args: argparse.Namespace) -> Submission:
    try:
        submission = Submission(project, args.file)
    except CommandError as error:
        _refuse_if_aiter_is_missing(error.__cause__, args)
        raise
    submission.force(args.backend, args.kv_format)
    return submission


def _describe_device(project: Project, submission: Submission, args: argparse.Namespace) -> str:
    line = f"Device: {describe_device(project.utils.get_device()).name}"
    if not args.target:
        return line
    line += ", emulated on the CPU"
    if args.aiter:
        return f"{line}, with aiter's kernels from {args.aiter}"
    forced = [getattr(submission.module, name, None) for name in ("BACKEND", "KV_FORMAT")]
    if submission.has_rows and forced[0] is None and forced[1] != "mxfp4":
        return (
            f"{line}\nWithout --aiter CHECKOUT, aiter's rows run on Triton, so this is not what the runner would run."
        )
    if not submission.has_rows and imports(submission.path, "aiter"):
        return (
            f"{line}\nWithout --aiter CHECKOUT, the submission's import of aiter fails, as it would not on the runner."
        )
    return line


def run(args: argparse.Namespace) -> int:
    if args.aiter and not args.target:
        raise CommandError("--aiter: expected --target gfx950 too; without it, an installed aiter runs on its GPU")
    if args.target and args.backend == "aiter" and not args.aiter:
        raise CommandError("--backend aiter: expected --aiter CHECKOUT too, since --target emulates its kernels")
    project = load_project(args.dir)
    if args.target:
        args.shapes = args.shapes or parse_workloads(EMULATED_SHAPES)
    workloads = chosen_workloads(args, torch.device("cpu") if args.target else project.utils.get_device(), TEST_SHAPES)
    verdicts = []
    with emulating(args.target, aiter=args.aiter) if args.target else contextlib.nullcontext() as gpu:
        submission = _load(project, args)  # in here, since it may ask for the GPU as it loads
        print(submission.origin)
        print(_describe_device(project, submission, args))
        if args.target:
            remark_on_triton(args.target)
        table = Table(
            Column("shape", 24),
            Column("backend"),
            Column("cache", len(args.kv_format or "")),
            Column("error", 6, "right"),
            Column("tokens probed", 18, "right"),
            Column("verdict"),
        )
        for workload in workloads:
            with tensors_on_gpu(False):  # the inputs and the reference must not come from emulated kernels
                outcome = _check(project, submission, workload, gpu, args)
            verdicts.append(kind := outcome.verdict.partition(":")[0])
            cells = workload.label, outcome.backend, outcome.kv_format, outcome.error, outcome.probed, outcome.verdict
            table.add_row(*cells, style={"FAIL": "red", "partial": "yellow"}.get(kind, ""))
            for detail in outcome.details:
                print(f"    {detail}", flush=True)
    partial = f", and {verdicts.count('partial')} passed in part" if "partial" in verdicts else ""
    print(f"{verdicts.count('pass')} of {len(verdicts)} shapes passed{partial}.")
    return int("FAIL" in verdicts)
