"""What a decoded instruction is, and the registry of decoders."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from mixed_mla_cli.emulator.numerics import Array
from mixed_mla_cli.emulator.waves import Cohort

Run = Callable[[Cohort], None]


class Queue(Enum):
    VMEM = auto()  # counted by vmcnt
    LDS = auto()  # by lgkmcnt
    SMEM = auto()  # by lgkmcnt too


class LdsUse(NamedTuple):
    is_write: bool
    offsets: Array  # of the bytes that a lane touches, from its address


@dataclass(frozen=True, eq=False)
class Operation:
    """What to run, and what the hazard checks and the scheduler must know of it."""

    run: Run
    queue: Queue | None = None  # where it stays until it is waited for
    returns: bool = False  # its first operand is written only then
    lds: LdsUse | None = None  # if so, `run` adds once to the cohort's lds_addresses
    waits: tuple[tuple[Queue, int], ...] = ()
    polls: bool = False  # a loop around it may be waiting for another workgroup


Decoder = Callable[..., Operation | Run]
DECODERS: list[tuple[re.Pattern[str], Decoder]] = []


def decodes(pattern: str) -> Callable[[Decoder], Decoder]:
    """Registers `decoder(instruction, *groups)` for the opcodes that match all of `pattern`.

    It returns an Operation, or just the function to run. It raises NotImplementedError for a form that has no model.
    """

    def register(decoder: Decoder) -> Decoder:
        DECODERS.append((re.compile(pattern), decoder))
        return decoder

    return register


def any_of(names: Iterable[str]) -> str:
    """A group for a pattern."""
    return f"({'|'.join(names)})"
