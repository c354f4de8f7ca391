"""The assembly of a code object, from llvm-objdump."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from mixed_mla_cli.emulator.errors import EmulationError

_OLDEST_LLVM = 20  # the first that knows gfx950
_CANDIDATES = ("llvm-objdump", "/opt/rocm/llvm/bin/llvm-objdump", *(f"llvm-objdump-{n}" for n in range(20, 30)))


def _output(*command: str | Path) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if finished.returncode:
        raise EmulationError(f"{command[0]} failed: {finished.stderr.strip()}")
    return finished.stdout


def find_objdump() -> str:
    chosen = os.environ.get("LLVM_OBJDUMP")
    for path in filter(None, map(shutil.which, [chosen] if chosen else _CANDIDATES)):
        version = re.search(r"LLVM version (\d+)", _output(path, "--version"))
        if version and int(version[1]) >= _OLDEST_LLVM:
            return path
    raise EmulationError(
        f"reading aiter's code objects needs llvm-objdump {_OLDEST_LLVM} or later, on PATH or named by LLVM_OBJDUMP; "
        + (f"got {chosen}" if chosen else "found none")
    )


@functools.lru_cache(16)
def disassemble(path: Path) -> str:
    """The code, then the kernel descriptor."""
    command = find_objdump(), "--mcpu=gfx950"
    return _output(*command, "--disassemble", path) + _output(*command, "--disassemble-all", "--section=.rodata", path)
