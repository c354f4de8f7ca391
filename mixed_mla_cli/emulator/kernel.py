"""A kernel's code, cut into blocks that are decoded when a wave first reaches them."""

import re
from dataclasses import dataclass

from mixed_mla_cli.emulator.assembly import Instruction, parse_assembly
from mixed_mla_cli.emulator.errors import UnknownInstruction
from mixed_mla_cli.emulator.isa import decode
from mixed_mla_cli.emulator.isa.control import ENDS_BLOCK
from mixed_mla_cli.emulator.isa.operation import Operation

_PACE = 16  # instructions that a wave of a hand-scheduled kernel may get ahead of the others


@dataclass(frozen=True, eq=False)
class Block:
    """Instructions that a wave runs from first to last, with no other wave in between."""

    number: int
    end: int  # the index of the instruction after it
    instructions: list[Instruction]
    operations: list[Operation]
    polls: bool


class Kernel:
    """A hand-scheduled kernel, such as aiter's, counts on its waves keeping pace where a compiler would synchronise.

    So its waves take short turns, and its waits and barriers are not checked.
    """

    def __init__(self, name: str, assembly: str, *, hand_scheduled: bool = False) -> None:
        self.name, self.assembly, self.hand_scheduled = name, assembly, hand_scheduled
        self.code = parse_assembly(assembly)
        self.descriptor = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", assembly, re.M)}
        operands = [operand for instruction in self.code for operand in instruction.operands]
        used = {x.first + n for x in operands if x.kind == "vector" for n in range(x.width)}
        self.vgprs = sorted(used | {0})

        starts = {0, *(int(x.value) for x in operands if x.kind == "word" and x.value >= 0)}
        for index, instruction in enumerate(self.code):
            if ENDS_BLOCK.fullmatch(instruction.opcode) or (hand_scheduled and index % _PACE == 0):
                starts.add(index + 1)
            if instruction.opcode == "s_getpc_b64":  # a long jump, whose distance the next instruction adds
                starts.add(index + 1 + int(self.code[index + 1].operands[-1].value))
        self.block_starts = sorted(start for start in starts if start < len(self.code))
        self._numbers = {start: number for number, start in enumerate(self.block_starts)}
        self._blocks: dict[int, Block] = {}

    def block_at(self, start: int) -> Block:
        if start not in self._blocks:
            if start not in self._numbers:
                raise UnknownInstruction(f"cannot emulate {self.name}: a wave jumps or runs to no known instruction")
            number = self._numbers[start]
            end = [*self.block_starts, len(self.code)][number + 1]
            instructions = self.code[start:end]
            operations = [self._decode(instruction) for instruction in instructions]
            self._blocks[start] = Block(number, end, instructions, operations, any(op.polls for op in operations))
        return self._blocks[start]

    def unknown_opcodes(self) -> list[str]:
        """Those of all instructions that have no model, whether or not a wave would reach them."""
        unknown = set()
        for instruction in self.code:
            try:
                decode(instruction)
            except NotImplementedError:
                unknown.add(instruction.opcode)
        return sorted(unknown)

    def _decode(self, instruction: Instruction) -> Operation:
        try:
            return decode(instruction)
        except NotImplementedError as missing:
            others = [opcode for opcode in self.unknown_opcodes() if opcode != instruction.opcode]
            raise UnknownInstruction(
                f"unknown instruction in {self.name}: {instruction}; the emulator has no model of {missing}"
                + (f", nor of {', '.join(others)}" if others else "")
            ) from None
