"""Compiling kernel variants with no GPU, and reading what they need from their machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import triton

from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.kernels.common.variant import Variant
from mixed_mla.kernels.compiling import compile_variant
from mixed_mla.runtime.precompile import compile_variants
from mixed_mla_cli.compiler.loops import innermost_loops

_MATRIX = re.compile(r"v_mfma|[HQ]G?MMA")
_CONVERSION = re.compile(r"v_cvt_\w+_(fp8|fp4)|F2FP.*E4M3.UNPACK")
_TRANSPOSING_READ = re.compile(r"ds_read\w+_tr_|LDSM.*\.MT")
_GLOBAL_LOAD = re.compile(r"(global|buffer)_load|LDG\.|LDGSTS|UTMALDG|UBLKCP")
_ASYNC_LOAD = re.compile(r"LDGSTS|UTMALDG|UBLKCP")  # marks the loop of warps that only load
_LOAD_WIDTHS = {
    "UTMA|UBLK": "bulk",
    r"dwordx4|\.128": "16 bytes",
    "dwordx3": "12 bytes",
    r"dwordx2|\.64": "8 bytes",
    "short|[US]16": "2 bytes",
    "byte|[US]8": "1 byte",
}


class BuildError(Exception):
    """The compiler refused a variant, or crashed on it."""


class TileLoop(NamedTuple):
    """The counts are for one thread and one tile, with every branch inside the loop taken."""

    length: int  # instructions
    matrix: Counter[str]
    conversions: Counter[str]  # from FP8 or FP4, in hardware
    transposing_reads: Counter[str]
    loads: Counter[str]  # from global memory, by width


class MachineCode(NamedTuple):
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    residents: int  # programs that a CU or SM holds at once; 0 if not even one fits
    loops: list[TileLoop]  # one, or one for each role if the warps are specialised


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


def disassemble_cubin(cubin: bytes) -> str:
    return _run_on_cubin(triton.knobs.nvidia.nvdisasm.path, "-c", cubin)


def _load_width(opcode: str) -> str:
    return next((width for pattern, width in _LOAD_WIDTHS.items() if re.search(pattern, opcode)), "4 bytes")


def _count(opcodes: list[str]) -> TileLoop:
    kinds = (Counter(filter(kind.match, opcodes)) for kind in (_MATRIX, _CONVERSION, _TRANSPOSING_READ))
    matrix, conversions, reads = kinds
    return TileLoop(
        len(opcodes), matrix, conversions, reads, Counter(map(_load_width, filter(_GLOBAL_LOAD.match, opcodes)))
    )


def _read(variant: Variant) -> MachineCode:
    kernel = compile_variant(variant)  # from Triton's cache
    shared, limit, warps = kernel.metadata.shared, KNOWN_DEVICES[variant.arch].shared_bytes, kernel.metadata.num_warps
    if variant.arch.startswith("gfx"):
        assembly = kernel.asm["amdgcn"]
        registers, spilled = _number_after("TotalNumVgprs", assembly), _number_after("ScratchSize", assembly)
        residents = min(_number_after("Occupancy", assembly) * 4 // warps, limit // max(shared, 1))  # 4 SIMDs a CU
    else:
        usage = _run_on_cubin(triton.knobs.nvidia.cuobjdump.path, "-res-usage", kernel.asm["cubin"])
        assembly = disassemble_cubin(kernel.asm["cubin"])
        registers, spilled = _number_after("REG", usage), _number_after("STACK", usage)
        # An SM has 64 warps, and 2,048 registers a lane that it hands out eight at a time. It has 1 KiB of shared
        # memory more than one program may use, and the driver takes that much for each.
        residents = min(min(2048 // (-(-registers // 8) * 8), 64) // warps, (limit + 1024) // (shared + 1024))
    loops = [_count(opcodes) for opcodes in innermost_loops(assembly, _MATRIX, _ASYNC_LOAD)]
    return MachineCode(warps, registers, spilled, shared, residents, loops)


def build_all(variants: Iterable[Variant]) -> dict[Variant, MachineCode | BuildError]:
    distinct = list(dict.fromkeys(variants))
    failures = compile_variants(distinct)
    return {each: BuildError(failures[each]) if each in failures else _read(each) for each in distinct}


def build(variant: Variant) -> MachineCode:
    code = build_all([variant])[variant]
    if isinstance(code, BuildError):
        raise code
    return code
