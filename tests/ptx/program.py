"""Parses a kernel's PTX."""

import itertools
import re
import struct
from typing import NamedTuple

_PIECE = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s][^,]*")


class Instruction(NamedTuple):
    guard: str | None
    guard_is_negated: bool
    name: str
    modifiers: list[str]
    operands: list  # each a name, an int, a list of those for {a, b}, or a tuple (base, offset) for [base + offset]


class Program(NamedTuple):
    parameters: list[tuple[str, str]]  # name and type
    threads: int
    instructions: list[Instruction]
    labels: dict[str, int]


def _operand(text, local_names):
    text = text.strip()
    if text.startswith("{"):
        return [_operand(item, local_names) for item in text[1:-1].split(",")]
    if text.startswith("["):
        base, _, offset = text[1:-1].partition("+")
        return _operand(base, local_names), int(offset or 0)
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?\d+\.\d*", text):
        return struct.unpack("I", struct.pack("f", float(text)))[0]
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", text):
        return int(text.rstrip("U"), 0) % 2**64
    return local_names.get(text, text)


def parse(ptx):
    ptx = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx, flags=re.M)
    head, body = ptx[ptx.index(".entry") :].split("{", 1)
    parameters = [(name, kind) for kind, name in re.findall(r"\.param \.(\w+).* (\w+_param_\d+)", head)]
    instructions, labels, scopes, serial = [], {}, [{}], itertools.count()
    for piece in _PIECE.finditer(body):
        brace, label, statement = piece.groups()
        if brace == "{":  # inline assembly repeats its labels
            block = body[piece.end() : body.index("}", piece.end())]
            scopes.append({name: f"{name}#{next(serial)}" for name in re.findall(r"(\w+):\s", block)})
        elif brace:
            scopes.pop()
            if not scopes:
                break
        elif label:
            labels[scopes[-1].get(label, label)] = len(instructions)
        else:
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement.strip(), re.S).groups()
            if opcode not in (".reg", ".pragma"):
                name, *modifiers = opcode.split(".")
                operands = [_operand(text, scopes[-1]) for text in _OPERAND.findall(rest)]
                is_negated = bool(guard) and guard.startswith("!")
                instructions.append(Instruction(guard and guard.lstrip("!"), is_negated, name, modifiers, operands))
    return Program(parameters, int(re.search(r"\.reqntid (\d+)", head)[1]), instructions, labels)
