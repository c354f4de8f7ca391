"""Branches, barriers, waits and modes."""

import re
from collections.abc import Callable

import numpy as np

from mixed_mla_cli.emulator.assembly import EXEC, M0, VCC, Instruction
from mixed_mla_cli.emulator.hazards import HazardKind
from mixed_mla_cli.emulator.isa.operands import read_scalar
from mixed_mla_cli.emulator.isa.operation import Operation, Queue, Run, any_of, decodes
from mixed_mla_cli.emulator.numerics import Array
from mixed_mla_cli.emulator.waves import Cohort, Status

# The scheduler points each wave past its block before running it, so these must be the last of theirs.
ENDS_BLOCK = re.compile(r"s_(c?branch\w*|barrier|endpgm|trap|[gs]etpc_b64)")

_CONDITIONS: dict[str, Callable[[Cohort], Array]] = {
    "branch": lambda waves: np.ones(waves.count, bool),
    "cbranch_scc0": lambda waves: ~waves.scc,
    "cbranch_scc1": lambda waves: waves.scc,
    "cbranch_vccz": lambda waves: waves.sgpr_pair(VCC) == 0,
    "cbranch_vccnz": lambda waves: waves.sgpr_pair(VCC) != 0,
    "cbranch_execz": lambda waves: waves.sgpr_pair(EXEC) == 0,
    "cbranch_execnz": lambda waves: waves.sgpr_pair(EXEC) != 0,
}


def _nothing(waves: Cohort) -> None:
    pass


@decodes(r"s_(nop|setprio|sleep|set_gpr_idx_off)")
def _no_effect(instruction: Instruction, name: str) -> Operation:
    return Operation(_nothing, polls=name == "sleep")


@decodes(f"s_{any_of(_CONDITIONS)}")
def _branch(instruction: Instruction, name: str) -> Run:
    label, is_taken = instruction.operands[0], _CONDITIONS[name]
    if label.kind != "word" or label.value < 0:
        raise NotImplementedError(f"its target {label.text}")

    def run(waves: Cohort) -> None:
        waves.batch.pc[waves.members[is_taken(waves)]] = label.value

    return run


@decodes(r"s_getpc_b64")
def _get_pc(instruction: Instruction) -> Run:
    return lambda waves: waves.set_sgpr(instruction.operands[0].first, waves.batch.pc[waves.select])


@decodes(r"s_setpc_b64")
def _set_pc(instruction: Instruction) -> Run:
    target = read_scalar(instruction.operands[0], "i64")

    def run(waves: Cohort) -> None:
        waves.batch.pc[waves.select] = target(waves)

    return run


@decodes(r"s_(barrier|endpgm|trap)")
def _stop(instruction: Instruction, name: str) -> Operation:
    def run(waves: Cohort) -> None:
        waves.batch.status[waves.select] = Status.AT_BARRIER if name == "barrier" else Status.ENDED
        if name == "trap":
            waves.report(HazardKind.TRAP, instruction, "aborts the kernel")

    return Operation(run, waits=() if name == "barrier" else tuple((queue, 0) for queue in Queue))


@decodes(r"s_waitcnt")
def _wait(instruction: Instruction) -> Operation:
    limits = {}
    for operand in instruction.operands:
        if not (counter := re.fullmatch(r"(vm|lgkm|exp)cnt\((\d+)\)", operand.text)):
            raise NotImplementedError(f"its operand {operand.text}")
        limits[counter[1]] = int(counter[2])
    queues = {Queue.VMEM: "vm", Queue.LDS: "lgkm", Queue.SMEM: "lgkm"}
    waits = tuple((queue, limits[name]) for queue, name in queues.items() if name in limits)
    if "vm" not in limits:
        return Operation(_nothing, waits=waits)
    return Operation(lambda waves: waves.ordering.wait(waves.ids, limits["vm"]), waits=waits)


@decodes(r"s_setreg_imm32_b32")
def _set_mode(instruction: Instruction) -> Run:
    field, value = instruction.operands
    if not re.fullmatch(r"hwreg\(HW_REG_(WAVE_)?MODE, 23, 1\)", field.text):
        raise NotImplementedError(f"its operand {field.text}")

    def run(waves: Cohort) -> None:
        waves.batch.saturates[waves.select] = int(value.value) & 1

    return run


@decodes(r"s_set_gpr_idx_on")
def _set_register_index(instruction: Instruction) -> Run:
    """The parser has marked the operands that it shifts."""
    index = read_scalar(instruction.operands[0])
    return lambda waves: waves.set_sgpr(M0, waves.sgpr(M0) & 0xFFFFFF00 | index(waves) & 255)
