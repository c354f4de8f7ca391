"""Vector instructions on pairs: two halves of a register, or two float32 in a pair of registers."""

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction, Operand
from mixed_mla_cli.emulator.isa.operands import Reader, read_vector, write_vector
from mixed_mla_cli.emulator.isa.operation import Run, any_of, decodes
from mixed_mla_cli.emulator.isa.vector import ELEMENTWISE, with_output_modifiers
from mixed_mla_cli.emulator.numerics import as_bits, fma, to_f16
from mixed_mla_cli.emulator.waves import Cohort

_PACKED = [name for name in ELEMENTWISE if name.endswith("16") and not name.startswith(("cvt", "dot", "pack", "fmac"))]
_PACKED += ["add_f32", "mul_f32", "fma_f32"]


def _read_half(operand: Operand, kind: str, is_high: int) -> Reader:
    if kind.endswith("16"):
        return read_vector(operand, kind, "WORD_1" if is_high else None)
    if operand.kind == "constant" and is_high:
        return read_vector(operand._replace(value=-(isinstance(operand.value, int) and operand.value < 0)), kind)
    return read_vector(operand._replace(first=operand.first + is_high), kind)


@decodes(f"v_pk_{any_of(_PACKED)}")
def _packed(instruction: Instruction, name: str) -> Run:
    """op_sel and neg_lo choose the sources of the low result, and op_sel_hi and neg_hi those of the high one."""
    kinds, function = ELEMENTWISE[name]
    function = with_output_modifiers(instruction, function, is_float="f" in kinds)
    names, (target, *operands) = kinds.split(), instruction.operands
    halves = [
        [
            _read_half(operand._replace(negated=bool(negated[n])), names[min(n, len(names) - 1)], selected[n])
            for n, operand in enumerate(operands)
        ]
        for selected, negated in (
            (instruction.digits("op_sel"), instruction.digits("neg_lo")),
            (instruction.digits("op_sel_hi", 1), instruction.digits("neg_hi")),
        )
    ]

    def run(waves: Cohort) -> None:
        low, high = [as_bits(function(*[read(waves) for read in sources])) for sources in halves]
        if target.width == 2:
            waves.set_vgpr(target.first, low)
            waves.set_vgpr(target.first + 1, high)
        else:
            waves.set_vgpr(target.first, high.astype(np.uint32) << 16 | low)

    return run


@decodes(r"v_pk_mov_b32")
def _move_pair(instruction: Instruction) -> Run:
    (target, *operands), selected = instruction.operands, instruction.digits("op_sel")
    instruction.digits("op_sel_hi")  # it has no effect
    sources = [_read_half(operand, "u32", selected[n]) for n, operand in enumerate(operands)]
    return lambda waves: waves.set_vgprs(
        target.first, np.stack(np.broadcast_arrays(*[read(waves) for read in sources]))
    )


@decodes(r"v_fma_mix(_f32|lo_f16|hi_f16)")
def _mixed_fma(instruction: Instruction, result: str) -> Run:
    """op_sel_hi says which sources are float16, and op_sel which half holds them."""
    selected, is_half = instruction.digits("op_sel"), instruction.digits("op_sel_hi")
    sources = [
        _read_half(operand, "f16", selected[n]) if is_half[n] else read_vector(operand, "f32")
        for n, operand in enumerate(instruction.operands[1:])
    ]
    function = with_output_modifiers(instruction, fma, is_float=True)
    write = write_vector(instruction, {"_f32": None, "lo_f16": "WORD_0", "hi_f16": "WORD_1"}[result])

    def run(waves: Cohort) -> None:
        value = function(*[read(waves).astype(np.float32) for read in sources])
        write(waves, value if result == "_f32" else to_f16(value, waves.saturates))

    return run
