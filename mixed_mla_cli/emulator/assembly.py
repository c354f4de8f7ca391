"""Parses AMDGCN assembly, as Triton or llvm-objdump prints it."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

# Scalar registers are numbered as the hardware encodes them. AGPRs follow the VGPRs in one file.
VCC, M0, EXEC, SGPRS = 106, 124, 126, 128
FIRST_AGPR, VGPRS = 256, 512

_NAMED_REGISTERS = {"vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1)}
_NAMED_REGISTERS |= {"exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1)}

_LABEL = re.compile(r"(?:[0-9a-f]+ <)?([.\w$]+)>?:")
_WORD = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
_MODIFIER = re.compile(r"\w+:|(offen|idxen|lds|sc0|sc1|nt|glc|clamp|row_mirror|row_half_mirror)$")
_REGISTER = re.compile(r"([vas])(?:(\d+)|\[(\d+):(\d+)\])")
_SOURCE_LINE = re.compile(r"([^\s/]+:\d+):\d+")
_LABEL_DISTANCE = re.compile(r"\(([.\w]+)-([.\w]+)\)(&4294967295|>>32)")


class Operand(NamedTuple):
    kind: Literal["vector", "scalar", "constant", "word"]  # a word is anything else: `off`, a label, `vmcnt(0)`
    text: str
    first: int = 0  # the number of its first register
    width: int = 0  # in registers
    value: int | float = 0
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False
    relative: bool = False  # M0 is added to the index, as between s_set_gpr_idx_on and _off

    @property
    def registers(self) -> int:
        """A bit for each register: the scalar ones, then the vector ones."""
        return (1 << self.width) - 1 << self.first + SGPRS * (self.kind == "vector")


@dataclass(eq=False)
class Instruction:
    text: str
    opcode: str  # without the encoding's suffix, such as _e32 or _dpp
    operands: list[Operand]
    modifiers: dict[str, str]
    line: int  # in the assembly, from 1
    source: tuple[str, ...]  # "file.py:line", then those of the calls that it was inlined into
    consumed: set[str] = field(default_factory=set)  # modifiers that a decoder asked for; any other has no model

    def __str__(self) -> str:
        return f"`{self.text}` ({f'{self.source[0]}, ' if self.source else ''}assembly line {self.line})"

    def modifier(self, name: str) -> str | None:
        self.consumed.add(name)
        return self.modifiers.get(name)

    def flag(self, name: str) -> bool:
        return self.modifier(name) is not None

    def number(self, name: str, default: int = 0) -> int:
        text = self.modifier(name)
        return default if text is None else int(text, 0)

    def digits(self, name: str, default: int = 0) -> list[int]:
        """A list such as op_sel:[1,0,0], padded to four."""
        given = [int(digit) for digit in re.findall(r"\d", self.modifier(name) or "")]
        return given + [default] * (4 - len(given))


def _parse_operand(text: str, labels: dict[str, int]) -> Operand:
    if re.fullmatch(r"-?\d+|-?0x[0-9a-f]+", text):
        return Operand("constant", text, value=int(text, 0))
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand("constant", text, value=float(text))
    if text.startswith("-"):
        return _parse_operand(text[1:], labels)._replace(negated=True)
    if text.startswith("|"):
        return _parse_operand(text.strip("|"), labels)._replace(absolute=True)
    if wrapped := re.fullmatch(r"(neg|sext)\((.*)\)", text):
        inner = _parse_operand(wrapped[2], labels)
        return inner._replace(negated=True) if wrapped[1] == "neg" else inner._replace(sign_extended=True)
    if register := _REGISTER.fullmatch(text):
        first = int(register[2] or register[3])
        width = int(register[4] or first) - first + 1
        if register[1] == "s":
            return Operand("scalar", text, first, width)
        return Operand("vector", text, first + FIRST_AGPR * (register[1] == "a"), width)
    if text in _NAMED_REGISTERS:
        return Operand("scalar", text, *_NAMED_REGISTERS[text])
    # The program counter counts instructions here, not bytes, and so do the two halves of a long jump's distance.
    if distance := _LABEL_DISTANCE.fullmatch(text):
        steps = labels[distance[1]] - labels[distance[2]]
        return Operand("constant", text, value=steps >> 32 if distance[3] == ">>32" else steps)
    return Operand("word", text, value=labels.get(text, -1))


def _parse_instruction(text: str, line: int, source: tuple[str, ...], labels: dict[str, int]) -> Instruction:
    name, *words = _WORD.findall(text)
    operands = [_parse_operand(word, labels) for word in words if not _MODIFIER.match(word)]
    modifiers = dict(word.partition(":")[::2] for word in words if _MODIFIER.match(word))
    return Instruction(text, re.sub(r"_(e32|e64|dpp|sdwa)$", "", name), operands, modifiers, line, source)


def _mark_relative_operands(code: list[Instruction]) -> None:
    positions: list[int] = []
    for number, instruction in enumerate(code):
        if instruction.opcode == "s_set_gpr_idx_on":
            roles = instruction.operands[1].text
            positions = [position for position, role in enumerate(("DST", "SRC0", "SRC1", "SRC2")) if role in roles]
        elif instruction.opcode == "s_set_gpr_idx_off":
            positions = []
        elif positions and instruction.opcode.startswith("v_"):
            operands = [
                operand._replace(relative=position in positions and operand.kind == "vector")
                for position, operand in enumerate(instruction.operands)
            ]
            code[number] = replace(instruction, operands=operands)


def parse_assembly(assembly: str) -> list[Instruction]:
    """A label becomes a word whose value is the index of its instruction."""
    statements: list[tuple[str, int, tuple[str, ...]]] = []
    labels: dict[str, int] = {}
    source: tuple[str, ...] = ()
    for number, line in enumerate(assembly.partition(".amdgpu_metadata")[0].splitlines(), 1):
        statement = re.split(r";|//", line, maxsplit=1)[0].strip()
        if statement.startswith(".loc"):
            source = tuple(_SOURCE_LINE.findall(line)) or source
        elif label := _LABEL.fullmatch(statement):
            labels[label[1]] = len(statements)
        elif line[:1].isspace() and statement[:1].isalpha():
            statements.append((statement, number, source))
    code = [_parse_instruction(*statement, labels) for statement in statements]
    _mark_relative_operands(code)
    return code
