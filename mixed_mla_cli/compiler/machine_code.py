"""Compiling a kernel variant with no GPU, and reading what it needs from its machine code."""

import multiprocessing
import os
import re
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import triton

from mixed_mla.kernels.common.params import Variant
from mixed_mla.kernels.compiling import compile_variant
from mixed_mla_cli.errors import describe_error

# What one program may use. An NVIDIA SM has 1 KiB more, and the driver takes that much for each program.
SHARED_BYTES = {"gfx950": 160 * 1024, "gfx942": 64 * 1024, "sm90": 227 * 1024, "sm80": 163 * 1024}

_MATRIX = re.compile(r"v_mfma|[HQ]G?MMA")
_CONVERSION = re.compile(r"v_cvt_\w+_(fp8|fp4)|F2FP.*E4M3.UNPACK")
_TRANSPOSING_READ = re.compile(r"ds_read\w+_tr_|LDSM.*\.MT")
_GLOBAL_LOAD = re.compile(r"(global|buffer)_load|LDG\.|LDGSTS|UTMALDG|UBLKCP")
_LOAD_BYTES = {r"dwordx4|\.128|UTMA|UBLK": 16, "dwordx3": 12, r"dwordx2|\.64": 8, "short|[US]16": 2, "byte|[US]8": 1}


class BuildError(Exception):
    """The compiler refused a variant, or crashed on it."""


class MachineCode(NamedTuple):
    """The counts are of the loop over tiles, for one thread."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    residents: int  # programs that a CU or SM holds at once; 0 if not even one fits
    loop_length: int  # instructions
    matrix: Counter[str]
    conversions: Counter[str]  # from FP8 or FP4, in hardware
    transposing_reads: Counter[str]
    load_bytes: Counter[int]


def _number_after(label: str, text: str) -> int:
    found = re.search(rf"{label}: ?(\d+)", text)
    if not found:
        raise BuildError(f"expected {label} in the compiler's output")
    return int(found[1])


def _run_on_cubin(tool: str, option: str, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool, option, file.name], capture_output=True, text=True, check=True).stdout


def tile_loop(assembly: str) -> list[str]:
    """The operations of the shortest loop that both loads and multiplies matrices, in AMDGCN or SASS."""
    operations: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in assembly.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(operations)
        elif instruction := re.match(r"\s+(?:/\*\w+\*/\s+)?(?:@\S+ +)?([a-zA-Z][\w.]*)([^;]*)", line):
            operations.append(instruction[1])
            target = re.search(r"\.L\w+", instruction[2])
            if target and target[0] in labels:
                loops.append(operations[labels[target[0]] :])
    fitting = (loop for loop in loops if any(map(_MATRIX.match, loop)) and any(map(_GLOBAL_LOAD.match, loop)))
    return min(fitting, key=len, default=[])


def _load_width(operation: str) -> int:
    return next((size for pattern, size in _LOAD_BYTES.items() if re.search(pattern, operation)), 4)


def _compile_and_read(variant: Variant) -> MachineCode:
    try:
        kernel = compile_variant(variant)
    except Exception as error:  # the compiler's errors share no base class, and the innermost says the most
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise BuildError(describe_error(cause).strip().splitlines()[-1]) from None
    shared, limit, warps = kernel.metadata.shared, SHARED_BYTES[variant.arch], kernel.metadata.num_warps
    if variant.arch.startswith("gfx"):
        assembly = kernel.asm["amdgcn"]
        registers, spilled = _number_after("TotalNumVgprs", assembly), _number_after("ScratchSize", assembly)
        residents = min(_number_after("Occupancy", assembly) * 4 // warps, limit // max(shared, 1))  # 4 SIMDs a CU
    else:
        tools, cubin = triton.knobs.nvidia, kernel.asm["cubin"]
        usage = _run_on_cubin(tools.cuobjdump.path, "-res-usage", cubin)
        assembly = _run_on_cubin(tools.nvdisasm.path, "-c", cubin)
        registers, spilled = _number_after("REG", usage), _number_after("STACK", usage)
        # An SM has 64 warps and 2,048 registers a lane, which it hands out eight at a time.
        residents = min(min(2048 // (-(-registers // 8) * 8), 64) // warps, (limit + 1024) // (shared + 1024))
    loop = tile_loop(assembly)
    matrix, conversions, reads = (
        Counter(filter(kind.match, loop)) for kind in (_MATRIX, _CONVERSION, _TRANSPOSING_READ)
    )
    loads = Counter(map(_load_width, filter(_GLOBAL_LOAD.match, loop)))
    return MachineCode(registers, spilled, shared, residents, len(loop), matrix, conversions, reads, loads)


def build(variant: Variant) -> MachineCode:
    """In a process of its own: a failed assertion in the compiler ends the process and prints the whole kernel."""
    context = multiprocessing.get_context("fork")  # safe, since this command never touches a GPU
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        ProcessPoolExecutor(1, context, initializer=os.dup2, initargs=(log.fileno(), 2)) as worker,
    ):
        try:
            return worker.submit(_compile_and_read, variant).result()
        except BrokenProcessPool:
            log.seek(0)
            raise BuildError(f"the compiler crashed: {log.readline().strip()[:300]}") from None
