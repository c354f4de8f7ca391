"""What `import aiter` finds during an emulation."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from mixed_mla_cli.emulator.aiter import operators, planner
from mixed_mla_cli.emulator.aiter.disassembly import find_objdump
from mixed_mla_cli.emulator.aiter.launcher import Launcher
from mixed_mla_cli.emulator.errors import EmulationError
from mixed_mla_cli.emulator.gpu import Gpu
from mixed_mla_cli.emulator.scheduler import COMPUTE_UNITS
from mixed_mla_cli.sources import load_module

_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp4x2": torch.float4_e2m1fn_x2,
    "fp8_e8m0": torch.float8_e8m0fnu,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "u32": torch.uint32,
}
_launchers: list[Launcher] = []  # of the emulations in progress; host code keeps aiter's functions from one to the next


def _stage1(*args: Any, **kwargs: Any) -> None:
    _launchers[-1].mla_decode_stage1_asm_fwd(*args, **kwargs)


def _keeping_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _launchers[-1].gpu.keeping_errors():
            return function(*args, **kwargs)

    return call


def _module(name: str, *folders: Path, **members: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __path__=list(map(str, folders)))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def _not_modelled(name: str) -> Callable[..., None]:
    """A file may import what it never calls."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise EmulationError(f"the emulator has no model of aiter.{name}")

    return _keeping_errors(refuse)


def _install(checkout: Path) -> None:
    models: list[Callable[..., Any]] = [planner.get_mla_metadata_info_v1, planner.get_mla_metadata_v1]
    models += [operators.mla_reduce_v1, operators.static_per_tensor_quant, operators.dynamic_per_tensor_quant]
    functions = {model.__name__: model for model in models} | {"mla_decode_stage1_asm_fwd": _stage1}
    aiter = _module("aiter", **{name: _keeping_errors(function) for name, function in functions.items()})
    _module("aiter.utility", checkout / "aiter/utility")  # its MXFP4 quantiser is plain Triton
    sys.modules["aiter.dtypes"] = dtypes = _module("aiter.utility.dtypes", **_DTYPES)
    _module("aiter.jit")
    _module("aiter.jit.utils")
    _module("aiter.jit.utils.chip_info", get_cu_num=lambda: COMPUTE_UNITS, get_gfx=lambda: "gfx950")
    vars(aiter).update(dtypes=dtypes, __getattr__=_not_modelled)
    vars(aiter).update(mla=load_module("aiter.mla", checkout / "aiter/mla.py"))


def _take_out_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "aiter"}


@contextlib.contextmanager
def aiter_from(checkout: Path, gpu: Gpu) -> Iterator[None]:
    _launchers.append(Launcher(checkout.resolve(), gpu))
    before, library = _take_out_modules(), torch.library.Library("aiter", "FRAGMENT")
    try:
        find_objdump()
        library.define(operators.REDUCE_SCHEMA)  # callers tell aiter's versions apart by it
        _install(checkout.resolve())
        yield
    finally:
        library._destroy()
        _launchers.pop()
        _take_out_modules()
        sys.modules.update(before)


@contextlib.contextmanager
def without_aiter() -> Iterator[None]:
    """An installed one would hand the host's memory to a real GPU. One that is already imported is left alone."""
    is_imported = "aiter" in sys.modules
    sys.modules.setdefault("aiter", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if not is_imported:
            sys.modules.pop("aiter", None)
