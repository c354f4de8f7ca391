"""Checking and timing every contestant on one shape, all by the same method."""

import argparse
import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mixed_mla.device import describe_device
from mixed_mla.problem import Problem
from mixed_mla.rows import Row
from mixed_mla.runtime.meta import competition_row
from mixed_mla_cli.bench.answers import Question, exact_answer, worst_error
from mixed_mla_cli.bench.batch import Batch, Paging, paging_for
from mixed_mla_cli.bench.calls import LibraryCall
from mixed_mla_cli.bench.peers import Bind, Peer, installed_peers
from mixed_mla_cli.bench.report import PeerResult, Result
from mixed_mla_cli.bench.suites import Case
from mixed_mla_cli.bench.timing import Method, Step, Stopwatch
from mixed_mla_cli.errors import describe_error
from mixed_mla_cli.options import BYTES_PER_TOKEN
from mixed_mla_cli.project import Input, Project, Submission, accuracy_of
from mixed_mla_cli.tables import format_row

PEER_ERROR_BOUND = 0.05


class WrongAnswer(Exception):
    pass


class DeviceLost(Exception):
    """A contestant faulted so that this process cannot use the GPU again. Holds its group and name, and the error."""


def _require_within(error: float, bound: float) -> None:
    if not error <= bound:
        raise WrongAnswer(f"error bound failed: relative error {error:.2%} (at most {bound:.1%})")


def time_read_floor(stopwatch: Stopwatch, method: Method, byte_count: int, eviction: str = "") -> float:
    if stopwatch.device.type != "cuda":
        return stopwatch.median(torch.ones(byte_count // 4).sum)
    from mixed_mla_cli.bench.read_floor import read_call  # a CPU needs no Triton

    calls = [read_call(byte_count, eviction, stopwatch.device) for _ in range(method.layers)]
    return stopwatch.median(method.step(calls, stopwatch.device)) / method.layers


class Bench:
    """What stays the same for a whole run."""

    def __init__(self, args: argparse.Namespace, project: Project, submission: Submission | None) -> None:
        self.args, self.project, self.submission = args, project, submission
        self.device = project.utils.get_device()
        self.device_info = describe_device(self.device)
        wanted = [] if args.no_peer else installed_peers(self.device_info)
        self.peers = [peer for peer in wanted if not args.peers or peer.name in args.peers]
        self.floors: dict[tuple[int, Method, str], float] = {}
        self.retired: dict[tuple[str, str], str] = {}  # (group, contestant) that lost the device, and why

    def repeats(self, suite: str) -> int:
        """A replay of the serving suite's graph is several calls already."""
        return self.args.repeats or (5 if self.device.type != "cuda" else 15 if suite == "serving" else 30)

    def device_works(self) -> bool:
        try:
            torch.randn(1, device=self.device).item()
        except RuntimeError:
            return False
        return True


class Contest:
    """One shape. Its data and answers are made once, and shared by the contestants."""

    def __init__(self, bench: Bench, case: Case) -> None:
        self.bench, self.case, self.args = bench, case, bench.args
        self.stopwatch = Stopwatch(bench.device, bench.project.utils.clear_l2_cache_large, bench.repeats(case.suite))
        self.method = Method(self.args.layers, True, self.args.between_layers) if case.suite == "serving" else Method()
        self._data: Input = None
        self._batches: dict[Paging, Batch] = {}
        self._answers: dict[tuple[Paging, Question], torch.Tensor] = {}

    def _formats(self) -> list[Any]:
        """With None, custom_kernel reads the caches that its table names."""
        default = {"serving": "fp8", "sparse": "fp8_ds_mla"}.get(self.case.suite)
        return [kv_format or default for kv_format in self.args.kv_format]

    def _library_calls(self, kv_format: str, form: str) -> Iterator[LibraryCall]:
        """Every Q dtype and math on the FP8 cache; on the others, to save compiling, the first of each."""
        args, count = self.args, None if kv_format == "fp8" else 1
        page_sizes = args.page_size[: 1 if form in ("decode", "graph") else None]
        for settings in itertools.product(args.q_dtype[:count], args.math[:count], page_sizes, args.row or [None]):
            if (call := LibraryCall(form, kv_format, *settings)).is_distinct(self.case.workload.q_len):
                yield call

    def _entries(self) -> Iterator[tuple[Result, LibraryCall | None]]:
        """Ours, each with a result to fill in. None stands for custom_kernel."""
        case, workload = self.case, self.case.workload
        sizes = workload.label, len(workload.kv_lens), sum(workload.kv_lens), workload.heads, workload.q_len
        forms = self.args.interface if case.suite == "leaderboard" else case.group.forms
        for kv_format, form in itertools.product(self._formats(), forms):
            if form == "custom_kernel":
                yield Result(*sizes, form, kv_format), None
                continue
            for call in self._library_calls(kv_format or "fp8", form):
                names_pages = form == "decode_paged" if case.suite == "leaderboard" else call.page_size != 64
                interface = f"{form}:{call.page_size}" if names_pages else form
                settings = call.q_dtype, call.math, format_row(call.row, with_format=False) if call.row else None
                yield Result(*sizes, interface, kv_format, case.suite, case.group.name, *settings), call

    def _batch(self, paging: Paging) -> Batch:
        if paging not in self._batches:
            self._batches[paging] = Batch(self.case, paging, self.bench.device, self.args.seed)
        return self._batches[paging]

    def rows_to_compile(self) -> Iterator[tuple[Problem, Row]]:
        """An entry that cannot run is passed over here, and reported when its turn comes."""
        bench, shape = self.bench, self.case.workload.shape
        for result, call in self._entries():
            with contextlib.suppress(TypeError, ValueError):
                if call:
                    batch = self._batch(call.paging(self.case.suite))
                    yield call.choose(batch, batch.blank_cache(call.kv_format), self.args.backend)
                elif bench.submission and bench.project.table_for(bench.submission.path) and not self.args.file:
                    tables = bench.project.configs.TABLES
                    yield competition_row(shape, bench.device_info, tables, self.args.backend, result.forced_format)

    def _attempt(self, name: str, result: Result | PeerResult, measure: Callable[[], None]) -> None:
        """Whatever a contestant raises, the others still count."""
        key = self.case.group.name, name
        if key in self.bench.retired:
            result.failure = self.bench.retired[key]
            return
        try:
            measure()
        except Exception as error:
            reason = str(error) if isinstance(error, WrongAnswer) else describe_error(error).strip()
            lines = reason.splitlines()
            result.failure = lines[0] if "CUDA" in lines[0] or len(lines) == 1 else f"{lines[0]} ... {lines[-1]}"
            result.median_us = None
            if not self.bench.device_works():
                raise DeviceLost(key, f"it faulted on {self.case.workload.label}: {result.failure}") from error

    def _step(self, bind: Bind, batch: Batch, kv_format: str, method: Method) -> Step:
        cache = batch.cache(kv_format)
        layers = [cache, *(cache.clone() for _ in range(method.layers - 1))]
        return method.step(list(map(bind, layers)), self.bench.device)

    def _check_and_time(
        self, result: Result | PeerResult, step: Step, paging: Paging, question: Question, bound: float
    ) -> list[float]:
        """Every layer is checked, and again after the timing, when an earlier call's state or output could show."""
        if (paging, question) not in self._answers:
            self._answers[paging, question] = exact_answer(self._batch(paging), question)
        answer, outputs = self._answers[paging, question], step()
        result.error = worst_error(outputs, answer)
        _require_within(result.error, bound)
        samples = [us / len(outputs) for us in self.stopwatch.samples(step)]
        for output in outputs:
            output.fill_(math.nan)
        result.error = max(result.error, worst_error(step(), answer))
        _require_within(result.error, bound)
        result.median_us = statistics.median(samples)
        return samples

    def _measure_peer(self, peer: Peer, result: PeerResult) -> None:
        paging = paging_for(self.case.suite)._replace(is_shuffled=self.case.suite != "leaderboard")
        batch = self._batch(paging)
        step = self._step(peer.plan(batch), batch, peer.kv_format, self.method)
        self._check_and_time(result, step, paging, Question(peer.kv_format, peer.q_dtype), PEER_ERROR_BOUND)

    def _library_step(self, call: LibraryCall) -> tuple[Step, Callable[[], object], Row]:
        """What is timed, one layer's call, and the row that it runs."""
        batch = self._batch(call.paging(self.case.suite))
        cache = batch.cache(call.kv_format)
        _, row = call.choose(batch, cache, self.args.backend)
        bind = functools.partial((call._replace(row=row) if self.args.backend else call).bind, batch)
        method = Method(is_graph=True) if call.form == "graph" else self.method
        step = self._step(bind, batch, call.kv_format, method)
        return step, step if call.form == "graph" else bind(cache), row

    def _measure_library(self, call: LibraryCall, result: Result) -> None:
        step, single, row = self._library_step(call)
        result.row, result.kv_format = repr(row), call.kv_format
        samples = self._check_and_time(result, step, call.paging(self.case.suite), call.question, row.error_bound)
        self._add_figures(result, samples, single)
        if evened := self._evened:
            result.uniform_us = self.stopwatch.median(evened._library_step(call)[0])

    def _input(self, kv_format: str | None) -> Input:
        """The competition's."""
        self._data = self._data or self.case.workload.generate(self.bench.project, self.args.seed)
        return self.bench.project.reference.with_cache(self._data, kv_format)

    @functools.cached_property
    def _evened(self) -> "Contest | None":
        if self.case.suite != "leaderboard" or not self.case.workload.is_ragged:
            return None
        return Contest(self.bench, self.case._replace(workload=self.case.workload.evened()))

    def _measure_submission(self, result: Result) -> None:
        submission = self.bench.submission
        assert submission
        submission.force(None, result.forced_format)
        custom_kernel, data = submission.module.custom_kernel, self._input(result.forced_format)
        call, row = functools.partial(custom_kernel, data), submission.row_for(data)
        verdict = self.bench.project.reference.check_error(data, call(), *accuracy_of(row))
        result.row, result.kv_format, result.error = row and repr(row), verdict.kv_format, verdict.error
        if not verdict.passed:
            raise WrongAnswer(verdict.message)
        self._add_figures(result, self.stopwatch.samples(call), call)
        if evened := self._evened:
            result.uniform_us = self.stopwatch.median(
                functools.partial(custom_kernel, evened._input(result.forced_format))
            )

    def _floor(self, byte_count: int, eviction: str = "") -> float:
        if (key := (byte_count, self.method, eviction)) not in self.bench.floors:
            self.bench.floors[key] = time_read_floor(self.stopwatch, self.method, byte_count, eviction)
        return self.bench.floors[key]

    def _add_figures(self, result: Result, samples: list[float], single: Callable[[], object]) -> None:
        result.median_us, result.mean_us = statistics.median(samples), statistics.fmean(samples)
        is_leaderboard = self.case.suite == "leaderboard"
        result.host_us = self.stopwatch.host_time(single, 200 if is_leaderboard else 20)
        byte_count = self.case.tokens_read * BYTES_PER_TOKEN[str(result.kv_format)]
        result.gb_per_s, result.floor_us = byte_count / result.median_us / 1e3, self._floor(byte_count)
        if is_leaderboard:  # loads with this hint can be a little faster
            result.evict_first_floor_us = self._floor(byte_count, "evict_first")
            result.below_floor = result.median_us < min(result.floor_us, result.evict_first_floor_us)

    def run(self) -> Iterator[Result | PeerResult]:
        """The peers first, since each of our results names them."""
        peers = []
        for peer in (peer for peer in self.bench.peers if peer.runs(self.case)):
            peers.append(PeerResult(peer.name, peer.kv_format))
            self._attempt(peer.name, peers[-1], functools.partial(self._measure_peer, peer, peers[-1]))
            yield peers[-1]
        for result, call in self._entries():
            measure = functools.partial(self._measure_library, call) if call else self._measure_submission
            result.peers = peers
            self._attempt(result.series, result, functools.partial(measure, result))
            yield result
