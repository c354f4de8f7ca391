"""Check and time a submission, beside the read floor and a peer."""

import argparse
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mixed_mla.api.arguments import library_row
from mixed_mla.device import describe_device
from mixed_mla.heuristics.defaults import default_row
from mixed_mla.rows import Row
from mixed_mla.runtime.meta import meta_problem
from mixed_mla_cli import options
from mixed_mla_cli.bench import report
from mixed_mla_cli.bench.interfaces import graph_call, paged_call, ragged_call
from mixed_mla_cli.bench.peers import Peer, installed_peer
from mixed_mla_cli.bench.report import PeerResult, Result
from mixed_mla_cli.bench.timing import Call, Stopwatch
from mixed_mla_cli.errors import CommandError, describe_error
from mixed_mla_cli.files import Output
from mixed_mla_cli.options import list_of, one_of, whole_number
from mixed_mla_cli.project import Input, Submission, accuracy_of, load_project
from mixed_mla_cli.workloads import RANKED_SHAPES, Workload, add_workload_options, chosen_workloads

INTERFACES = ("custom_kernel", "decode", "decode_paged", "graph")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file_argument(parser)
    options.add_project_options(parser, several_formats=True)
    add_workload_options(parser)
    add = parser.add_argument
    add(
        "--interface",
        type=list_of(one_of(INTERFACES)),
        default=["custom_kernel"],
        help=f"any of {','.join(INTERFACES)}",
    )
    add("--page-size", type=list_of(whole_number(1, 4096)), default=[64], help="for decode_paged (default: 64)")
    add("--repeats", type=whole_number(1, 10000), help="timed calls a figure (default: 30, or 5 on a CPU)")
    add("--no-peer", action="store_true", help="leave out FlashInfer or aiter")
    add("--json", type=Path, metavar="PATH", help="write every figure here")


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.project = load_project(args.dir)
        self.submission = Submission(self.project, args.file)
        self.submission.force(args.backend, args.kv_format[0])
        self.device = self.project.utils.get_device()
        self.device_info = describe_device(self.device)
        repeats = args.repeats or (30 if self.device.type == "cuda" else 5)
        self.stopwatch = Stopwatch(self.device, self.project.utils.clear_l2_cache_large, repeats)
        self.peer = None if args.no_peer else installed_peer(self.device_info)
        self.floors: dict[int, tuple[float, float]] = {}

    def measure(self, workload: Workload) -> Iterator[Result]:
        """One result for each format and interface."""
        data = workload.generate(self.project, self.args.seed)
        uniform_data = workload.evened().generate(self.project, self.args.seed) if workload.is_ragged else None
        peer_result = self._measure_peer(self.peer, data) if self.peer else None
        sizes = (len(workload.kv_lens), sum(workload.kv_lens), workload.heads, workload.q_len)
        for kv_format in self.args.kv_format:
            self.submission.force(None, kv_format)
            for interface in self._interfaces():
                result = Result(workload.label, *sizes, interface, kv_format, peer=peer_result)
                try:
                    self._check_and_time(result, workload, data, uniform_data)
                except Exception as error:  # a submission may raise anything, and the other shapes still count
                    result.failure = describe_error(error)
                yield result

    def _interfaces(self) -> Iterator[str]:
        for name in self.args.interface:
            yield from (f"{name}:{size}" for size in self.args.page_size) if name == "decode_paged" else [name]

    def _heuristic_row(self, result: Result, workload: Workload) -> Row:
        problem = meta_problem(workload.shape, result.forced_format or "fp8", self.device_info)
        return default_row(self.args.backend, problem) if self.args.backend else library_row(problem)

    def _prepare(self, result: Result, workload: Workload, data: Input) -> tuple[Call, Any]:
        """The call to time, and the row that it runs if that is known."""
        if result.interface == "custom_kernel":
            return functools.partial(self.submission.module.custom_kernel, data), self.submission.row_for(data)
        rule_row = self._heuristic_row(result, workload)
        kv_format, row = rule_row.kv_format, rule_row if self.args.backend else None
        name, _, page_size = result.interface.partition(":")
        call = paged_call(data, kv_format, row, int(page_size)) if page_size else ragged_call(data, kv_format, row)
        return graph_call(call) if name == "graph" else call, row

    def _check_and_time(self, result: Result, workload: Workload, data: Input, uniform_data: Input | None) -> None:
        call, row = self._prepare(result, workload, data)
        accuracy = accuracy_of(row)
        if row is None and result.interface != "custom_kernel":  # the library chooses its own row, by the rule
            accuracy = accuracy_of(self._heuristic_row(result, workload))
        output = call().flatten(0, 1) if result.interface.startswith("decode_paged") else call()
        verdict = self.project.reference.check_error(data, output, *accuracy)
        result.row, result.kv_format, result.error = row and repr(row), verdict.kv_format, verdict.error
        if not verdict.passed:
            result.failure = verdict.message
            return
        samples = self.stopwatch.samples(call)
        result.median_us, result.mean_us = statistics.median(samples), statistics.fmean(samples)
        result.host_us = self.stopwatch.host_time(call)
        byte_count = result.tokens * options.BYTES_PER_TOKEN[verdict.kv_format]
        result.gb_per_s = byte_count / result.median_us / 1e3
        if byte_count not in self.floors:
            self.floors[byte_count] = time_read_floors(self.stopwatch, byte_count)
        result.floor_us, result.evict_first_floor_us = self.floors[byte_count]
        result.below_floor = result.median_us < min(self.floors[byte_count])
        if uniform_data is not None:
            result.uniform_us = self.stopwatch.median(self._prepare(result, workload.evened(), uniform_data)[0])

    def _measure_peer(self, peer: Peer, data: Input) -> PeerResult:
        result = PeerResult(peer.name, peer.kv_format)
        try:
            call = peer.prepare(data)
            verdict = self.project.reference.check_error(data, call(), peer.kv_format)
            result.error = verdict.error
            if verdict.passed:
                result.median_us = self.stopwatch.median(call)
            else:
                result.failure = verdict.message
        except Exception as error:  # a peer's trouble is reported, and ours is still measured
            result.failure = describe_error(error).partition("\n")[0]
        return result


def time_read_floors(stopwatch: Stopwatch, byte_count: int) -> tuple[float, float]:
    """With plain loads, which is the floor, and with the evict-first hint, which can be a little faster."""
    if stopwatch.device.type != "cuda":
        floor = stopwatch.median(torch.ones(byte_count // 4).sum)
        return floor, floor
    from mixed_mla_cli.bench.read_floor import time_gpu_read  # a CPU needs no Triton

    return time_gpu_read(stopwatch, byte_count, ""), time_gpu_read(stopwatch, byte_count, "evict_first")


def run(args: argparse.Namespace) -> int:
    if args.file and args.interface != ["custom_kernel"]:
        raise CommandError(f"--interface: expected custom_kernel, since FILE was given, got {','.join(args.interface)}")
    bench = Bench(args)
    if "graph" in args.interface and bench.device.type != "cuda":
        raise CommandError("--interface: graph needs a GPU, and torch sees none")
    workloads = chosen_workloads(args, bench.device, RANKED_SHAPES)
    output = args.json and Output("--json", args.json, "an earlier report", report.is_report)
    peer = f"{bench.peer.name}, {bench.peer.kv_format} cache" if bench.peer else "none"
    print(bench.submission.origin)
    print(f"Device: {bench.device_info.name}. Peer: {peer}. Shapes: {len(workloads)}.")
    print(report.HEADER, flush=True)
    results = []
    for workload in workloads:
        for result in bench.measure(workload):
            results.append(result)
            print(report.format_result(result), flush=True)
        if output and (output.is_replaceable or workload is workloads[-1]):  # an interrupted run keeps its part
            settings = {"backend": args.backend, "repeats": bench.stopwatch.repeats, "seed": args.seed}
            output.write(report.to_json(bench.device_info, settings, results))
    for series, times in report.geomeans(results).items():
        print(report.format_geomean(series, times))
    return int(any(result.failure for result in results))
