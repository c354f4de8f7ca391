"""A Triton driver whose target is gfx950, and whose launcher emulates."""

import contextlib
import functools
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from mixed_mla_cli.emulator.abi import Grid
from mixed_mla_cli.emulator.errors import EmulationError
from mixed_mla_cli.emulator.gpu import Gpu
from mixed_mla_cli.emulator.hazards import Hazard, HazardKind
from mixed_mla_cli.emulator.torch_device import DEVICE, PROPERTIES
from mixed_mla_cli.emulator.waves import LANES, MAX_LDS_BYTES

_FORMATS = {"i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u1": "B", "u8": "B", "u16": "H", "u32": "I"}
_FORMATS |= {"u64": "Q", "fp16": "e", "fp32": "f", "f32": "f", "fp64": "d"}
_ARGUMENT_PLACE = re.compile(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)")
_MAX_THREADS = 1024


class _Argument(NamedTuple):
    name: str
    path: tuple[int, ...]  # through the nested tuples, as the compiler's attributes name it
    kind: str
    value: Any


def _flatten(names: Sequence[str], kinds: Sequence[Any], values: Any, path: tuple[int, ...]) -> Iterator[_Argument]:
    if len(values) != len(kinds):
        raise TypeError(f"expected {len(kinds)} kernel arguments ({', '.join(names)}), got {len(values)}")
    for position, (name, kind, value) in enumerate(zip(names, kinds, values, strict=True)):
        if isinstance(kind, tuple):
            fields = [f"{name}.{field}" for field in getattr(kind, "_fields", range(len(kind)))]
            yield from _flatten(fields, kind, value, (*path, position))
        elif kind.startswith("*"):
            yield _Argument(
                name, (*path, position), kind, value.data_ptr() if hasattr(value, "data_ptr") else value or 0
            )
        elif kind != "constexpr":
            yield _Argument(name, (*path, position), kind, value)


def _encode(argument: _Argument) -> bytes:
    if argument.kind == "bf16":
        return struct.pack("<f", argument.value)[2:]
    if not (code := "Q" if argument.kind.startswith("*") else _FORMATS.get(argument.kind)):
        raise EmulationError(f"the emulator cannot pass {argument.name}, an argument of type {argument.kind}")
    return struct.pack(f"<{code}", argument.value)


def _pack(assembly: str, explicit: list[bytes], grid: Grid, threads: int, lds_bytes: int) -> bytes:
    """Lays the arguments out as the assembly's metadata says, with the hidden ones that HIP adds."""
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": lds_bytes}
    for axis, count, size in zip("xyz", grid, (threads, 1, 1), strict=True):
        hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
    packed, values = b"", iter(explicit)
    for offset, size, kind in _ARGUMENT_PLACE.findall(assembly[assembly.rfind("amdhsa.kernels") :]):
        value = hidden.get(kind, 0).to_bytes(int(size), "little") if kind.startswith("hidden") else next(values, b"")
        packed = packed.ljust(int(offset), b"\0") + value.ljust(int(size), b"\0")
    return packed


class _Launcher:
    """A compiled kernel keeps its launcher, so this serves whichever emulation is in progress."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata = source, metadata

    @functools.cached_property
    def _assembly(self) -> str:
        path = get_cache_manager(self._metadata.hash).get_file(f"{self._source.name[:150]}.amdgcn")
        if self._metadata.target.arch != "gfx950" or path is None:
            raise EmulationError(f"expected gfx950 assembly of {self._metadata.name} in Triton's cache, and found none")
        return Path(path).read_text()

    def _broken_promises(self, arguments: list[_Argument]) -> list[Hazard]:
        """The compiler builds wide accesses and address arithmetic on these."""
        return [
            Hazard(HazardKind.MISALIGNED, None, f"{name} is {value:#x}, but was compiled as a multiple of {divisor}")
            for name, path, _, value in arguments
            for attribute, divisor in getattr(self._source, "attrs", {}).get(path, ())
            if attribute == "tt.divisibility" and value % divisor
        ]

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        """`rest` is the queue, the function, two kinds of metadata, two hooks, and then the kernel's arguments."""
        if not isinstance(driver := triton.runtime.driver.active, _Driver):
            raise EmulationError(f"{self._metadata.name} was loaded by the emulator, and runs only in it")
        metadata, signature, gpu, grid = self._metadata, self._source.signature, driver.gpu, (x, y, z)
        with gpu.keeping_errors():
            arguments = list(_flatten(list(signature), list(signature.values()), rest[6:], ()))
            scratch_bytes = math.prod(grid) * (getattr(metadata, "global_scratch_size", 0) or 0)
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8)
            arguments.append(_Argument("Triton's scratch", (), "*u8", scratch.data_ptr()))
            threads = metadata.num_warps * LANES
            packed = _pack(self._assembly, list(map(_encode, arguments)), grid, threads, metadata.shared)
            pointers = {argument.name: argument.value for argument in arguments if argument.kind.startswith("*")}
            kernel = gpu.load(metadata.name, self._assembly)
            launch = gpu.launch(kernel, grid, metadata.num_warps, packed, pointers, metadata.shared)
            launch.hazards.extend(self._broken_promises(arguments))


class _Utils:
    def load_binary(self, name: str, *rest: Any) -> tuple[Any, ...]:
        """(module, function, registers, spills, most threads). With no module, Triton has nothing to unload later."""
        return None, name, 0, 0, _MAX_THREADS

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return {
            "arch": PROPERTIES.gcnArchName,
            "max_shared_mem": MAX_LDS_BYTES,
            "max_num_regs": PROPERTIES.regs_per_multiprocessor,
            "max_threads_per_sm": PROPERTIES.max_threads_per_multi_processor,
            "multiprocessor_count": PROPERTIES.multi_processor_count,
            "warpSize": LANES,
        }


class _Driver:
    launcher_cls, utils = _Launcher, _Utils()

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("hip", "gfx950", LANES)

    def get_current_device(self) -> int:
        return DEVICE.index

    def get_active_torch_device(self) -> torch.device:
        return DEVICE

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """There are no times to compare, so an autotuner takes its first configuration."""
        return lambda call, *, quantiles, **options: [math.inf] * len(quantiles)


@contextlib.contextmanager
def triton_on(gpu: Gpu) -> Iterator[None]:
    if triton.knobs.runtime.interpret:
        raise EmulationError("expected TRITON_INTERPRET to be unset, since the interpreter compiles nothing; it is set")
    drivers = triton.runtime.driver
    previous = drivers._active  # `active` would look for a real GPU
    drivers.set_active(_Driver(gpu))
    try:
        yield
    finally:
        drivers.set_active(previous)
