"""Run a submission against float64 attention, and see that it skips no token."""

import argparse
import copy
from dataclasses import dataclass

from mixed_mla.device import describe_device
from mixed_mla_cli import options
from mixed_mla_cli.errors import describe_error
from mixed_mla_cli.probes import probe_tokens
from mixed_mla_cli.project import Input, Project, Submission, accuracy_of, load_project
from mixed_mla_cli.workloads import add_workload_options, chosen_workloads

TEST_SHAPES = "4x1024,32x1024,64x8192,256x8192"  # those of the leaderboard's test mode


@dataclass
class _Line:
    shape: str
    backend: str = "-"
    kv_format: str = "-"
    error: str = "-"
    probed: str = "-"
    verdict: str = "pass"

    def __str__(self) -> str:
        return (
            f"{self.shape:<24} {self.backend:<8} {self.kv_format:<6} {self.error:>7} {self.probed:>20}  {self.verdict}"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file_argument(parser)
    options.add_project_options(parser)
    add_workload_options(parser)
    parser.add_argument(
        "--probes",
        type=options.whole_number(1, 65536),
        help="most calls a shape that look for skipped tokens (default: 512, or 64 on a CPU)",
    )


def _find_fault(project: Project, submission: Submission, data: Input, probes: int, line: _Line) -> str | None:
    """Fills in `line` as far as the check gets."""
    custom_kernel, row = submission.module.custom_kernel, submission.row_for(data)
    line.backend = row.backend if row else "-"
    verdict = project.reference.judge(data, custom_kernel(copy.deepcopy(data)), *accuracy_of(row))
    if verdict.kv_format:
        line.kv_format, line.error = verdict.kv_format, f"{verdict.error:.2%}"
    if not verdict.passed:
        return verdict.message
    coverage = probe_tokens(custom_kernel, data, probes)
    line.probed = f"{coverage.probed} of {len(data[1]['bf16'])}"
    if coverage.missed:
        sequence, position = coverage.missed[0]
        return f"skipped {len(coverage.missed)} of the probed tokens, first token {position} of sequence {sequence}"
    return None


def run(args: argparse.Namespace) -> int:
    project = load_project(args.dir)
    submission = Submission(project, args.file)
    submission.force(args.backend, args.kv_format)
    device = project.utils.get_device()
    workloads = chosen_workloads(args, device, TEST_SHAPES)
    probes = args.probes or (512 if device.type == "cuda" else 64)
    print(submission.origin)
    print(f"Device: {describe_device(device).name}")
    print(_Line("shape", "backend", "cache", "error", "tokens probed", "verdict"), flush=True)
    failures = 0
    for workload in workloads:
        line = _Line(workload.label)
        try:
            fault = _find_fault(project, submission, workload.generate(project, args.seed), probes, line)
        except Exception as error:  # a submission may raise anything, and the other shapes still count
            fault = describe_error(error)
        if fault:
            failures += 1
            line.verdict = f"FAIL: {fault}"
        print(line, flush=True)
    print(f"{len(workloads) - failures} of {len(workloads)} shapes passed.")
    return int(failures > 0)
