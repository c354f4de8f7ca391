"""Finds what hardware would get right only by luck. Here every access completes at once, so no value shows it."""

from enum import StrEnum
from typing import NamedTuple

from mixed_mla_cli.emulator.assembly import Instruction


class HazardKind(StrEnum):
    OUT_OF_BOUNDS = "out of bounds"
    MISALIGNED = "misaligned argument"
    MISSING_WAIT = "missing wait"
    MISSING_BARRIER = "missing barrier"
    MISSING_RELEASE = "missing release"
    MISSING_ACQUIRE = "missing acquire"
    HANG = "hang"
    TRAP = "trap"


class Hazard(NamedTuple):
    kind: HazardKind
    instruction: Instruction | None
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {f'{self.instruction} ' if self.instruction else ''}{self.detail}"


class HazardLog:
    """Keeps the first hazard of each kind at each instruction."""

    def __init__(self) -> None:
        self._hazards: dict[tuple[HazardKind, Instruction | None], Hazard] = {}

    def add(self, hazard: Hazard) -> None:
        self._hazards.setdefault((hazard.kind, hazard.instruction), hazard)

    def to_list(self) -> list[Hazard]:
        return list(self._hazards.values())
