"""The shapes that commands run, and how they are spelled."""

import argparse
import itertools
import math
import os
import random
import re
from typing import NamedTuple

import torch

from mixed_mla.api.checks import MAX_HEADS, MAX_ROWS
from mixed_mla.problem import KEY_WIDTH, Shape
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.options import BYTES_PER_TOKEN, list_of, whole_number
from mixed_mla_cli.project import Input, Project

RANKED_SHAPES = ",".join(f"{batch}x{kv_len}" for batch in (4, 32, 64, 256) for kv_len in (1024, 8192))
CPU_SHAPES = "4x1024,2x8192"
MAX_SEQUENCES = 65536

_TERM = re.compile(r"(?:(\d{1,12})x)?(lognormal:|normal:)?(\d{1,12})")
_QUERIES = re.compile(r"(.*?)(?:h(\d{1,12}))?(?:q(\d{1,12}))?")
_MAX_Q_LEN = 8


class Workload(NamedTuple):
    name: str
    kv_lens: tuple[int, ...]
    heads: int = 16
    q_len: int = 1

    @property
    def label(self) -> str:
        return (
            self.name + (f" h{self.heads}" if self.heads != 16 else "") + (f" q{self.q_len}" if self.q_len > 1 else "")
        )

    @property
    def is_ragged(self) -> bool:
        return len(set(self.kv_lens)) > 1

    @property
    def shape(self) -> Shape:
        batch = len(self.kv_lens)
        return Shape(batch, math.ceil(sum(self.kv_lens) / batch), self.heads, self.q_len)

    def evened(self) -> "Workload":
        """The uniform batch with as many sequences and, but for rounding, as many tokens."""
        batch, kv_len = self.shape[:2]
        return self._replace(name=f"{batch}x{kv_len}", kv_lens=(kv_len,) * batch)

    def generate(self, project: Project, seed: int) -> Input:
        q_lens = [self.q_len] * len(self.kv_lens)
        return project.reference.generate_ragged_input(q_lens, self.kv_lens, heads=self.heads, seed=seed)


def _draw_lengths(count: int, distribution: str | None, length: int, draws: random.Random) -> list[int]:
    if distribution == "lognormal:":
        return [math.ceil(length * draws.lognormvariate(0, 1)) for _ in range(count)]
    if distribution == "normal:" and count:  # with half the mean as its deviation, scaled to keep the total
        ends = list(itertools.accumulate((max(draws.gauss(1, 0.5), 1 / 16) for _ in range(count)), initial=0.0))
        return [end - begin for begin, end in itertools.pairwise(round(x / ends[-1] * count * length) for x in ends)]
    return [length] * count


def parse_workload(text: str) -> Workload:
    """Terms joined by +, and then perhaps hHEADS and qQUERIES.

    A term is LENGTH, COUNTxLENGTH, COUNTxlognormal:MEDIAN (sigma 1) or COUNTxnormal:MEAN. Draws never vary.
    """
    parts = _QUERIES.fullmatch("".join(text.lower().split()))
    assert parts  # it matches anything
    name, heads = parts[1], whole_number(1, MAX_HEADS)(parts[2] or "16")
    q_len = whole_number(1, _MAX_Q_LEN)(parts[3] or "1")
    draws = random.Random(0)
    kv_lens: list[int] = []
    for term in name.split("+"):
        # A lone number is most likely half of "4,1024".
        if not (match := _TERM.fullmatch(term)) or name.isdecimal():
            raise argparse.ArgumentTypeError(
                f"expected a shape such as 4x1024, 65536+63x512 or 128xlognormal:4096, got {text!r}"
            )
        count, length = int(match[1] or 1), int(match[3])
        if len(kv_lens) + count > MAX_SEQUENCES:
            raise argparse.ArgumentTypeError(f"expected at most {MAX_SEQUENCES:,} sequences, got {text!r}")
        kv_lens += _draw_lengths(count, match[2], length, draws)
    if not 1 <= sum(kv_lens) <= MAX_ROWS:
        raise argparse.ArgumentTypeError(f"expected 1 to {MAX_ROWS:,} tokens, got {sum(kv_lens):,} in {text!r}")
    return Workload(name, tuple(kv_lens), heads, q_len)


parse_workloads = list_of(parse_workload)


def add_workload_options(parser: argparse.ArgumentParser, *, table_keys_only: bool = False) -> None:
    examples = "4x1024,32x8192" if table_keys_only else "4x1024,65536+63x512,128xnormal:4096h64q2"
    parser.add_argument("--shapes", type=parse_workloads, help=f"such as {examples} (default: the leaderboard's)")
    parser.add_argument("--seed", type=whole_number(0, 2**32 - 1), default=0, help="of Q and the cache (default: 0)")
    parser.set_defaults(heads=None, q_len=None)
    if not table_keys_only:
        parser.add_argument("--heads", type=list_of(whole_number(1, MAX_HEADS)), help="head counts (default: 16)")
        parser.add_argument(
            "--q-len", type=list_of(whole_number(1, _MAX_Q_LEN)), help="query tokens a sequence (default: 1)"
        )


def chosen_workloads(args: argparse.Namespace, device: torch.device, gpu_shapes: str) -> list[Workload]:
    shapes = args.shapes or parse_workloads(gpu_shapes if device.type == "cuda" else CPU_SHAPES)
    workloads = [
        shape._replace(heads=heads or shape.heads, q_len=q_len or shape.q_len)
        for heads in args.heads or [None]
        for q_len in args.q_len or [None]
        for shape in shapes
    ]
    workloads = list(dict.fromkeys(workloads))
    memory = _memory_bytes(device)
    for workload in workloads:
        # Three caches and a copy of them; Q and a few float64 outputs.
        query_rows = len(workload.kv_lens) * workload.q_len * workload.heads
        needed = 2 * sum(workload.kv_lens) * sum(BYTES_PER_TOKEN.values()) + query_rows * KEY_WIDTH * 32
        if needed > memory:
            raise CommandError(
                f"--shapes: expected a shape that fits the {memory / 2**30:.0f} GiB of {device}, "
                f"got {workload.label}, which needs {needed / 2**30:.0f} GiB"
            )
    return workloads


def _memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
