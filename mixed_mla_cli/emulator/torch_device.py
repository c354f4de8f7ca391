"""Makes torch's CPU pass for an AMD GPU, so that host code takes the path that it takes on one."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from mixed_mla_cli.emulator.errors import EmulationError
from mixed_mla_cli.emulator.memory import POISON
from mixed_mla_cli.emulator.scheduler import COMPUTE_UNITS
from mixed_mla_cli.emulator.waves import LANES, MAX_LDS_BYTES

# Numbered after any real GPU, so that nothing cached for one is taken for the other's.
DEVICE = torch.device("cuda", torch.cuda.device_count())
PROPERTIES = SimpleNamespace(
    name="AMD Instinct MI355X",
    gcnArchName="gfx950:sramecc+:xnack-",
    major=9,
    minor=5,
    multi_processor_count=COMPUTE_UNITS,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=4 * 512 * LANES,
    shared_memory_per_block=MAX_LDS_BYTES,
    shared_memory_per_block_optin=MAX_LDS_BYTES,
    shared_memory_per_multiprocessor=MAX_LDS_BYTES,
    warp_size=LANES,
    L2_cache_size=4 * 2**20,
    total_memory=288 * 2**30,
)

_UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_ON_GPU = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_claims_tensors = ContextVar("claims_tensors", default=True)
_addressed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # those whose address has been asked for


def _holding(address: int) -> torch.UntypedStorage | None:
    return next((each for each in _addressed if 0 <= address - each.data_ptr() < each.nbytes()), None)


def storage_at(address: int) -> torch.UntypedStorage | None:
    """The live allocation that holds this address."""
    if address and _holding(address) is None:  # it may have been taken in another thread, or before emulation began
        with torch._C.DisableTorchFunction():
            tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
            _addressed.update(each.untyped_storage() for each in tensors if each.is_cpu and torch._C._has_storage(each))
    return _holding(address)


def _on_host(value: Any) -> Any:
    names_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return torch.device("cpu") if names_gpu else value


class _HostAsGpu(TorchFunctionMode):
    """Every CPU tensor says that it is on the GPU, and what is asked of the GPU is made on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")  # if func is a property's getter
        if attribute in _ON_GPU and args[0].is_cpu and _claims_tensors.get():
            return _ON_GPU[attribute]
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.get_device:
            return DEVICE.index
        if func is torch.Tensor.data_ptr and args[0].is_cpu and torch._C._has_storage(args[0]):
            _addressed.add(args[0].untyped_storage())
        if func is torch.Tensor.to:
            args = tuple(map(_on_host, args))
        if "device" in kwargs:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _on_host(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if (operator := _library_operator(func)) is not None:
            return self._run_operator(operator, args, kwargs)
        result = func(*args, **kwargs)
        if func in _UNINITIALISED and result.is_cpu:
            result.untyped_storage().fill_(POISON)  # so that an output left unwritten shows
        return result

    def _run_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Torch turns a mode off inside what it intercepts, but an operator written in Python launches kernels."""
        keys = torch._C.DispatchKey
        key = keys.CUDA if operator.has_kernel_for_dispatch_key(keys.CUDA) else keys.CPU
        with self:
            return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def _library_operator(func: Any) -> Any:
    operator = getattr(func, "default", None) if isinstance(func, torch._ops.OpOverloadPacket) else func
    return operator if isinstance(operator, torch._ops.OpOverload) and operator.namespace != "aten" else None


@contextlib.contextmanager
def tensors_on_gpu(are_on_gpu: bool) -> Iterator[None]:
    """With False, CPU tensors say what they are, so that code which is not under test launches no kernel."""
    token = _claims_tensors.set(are_on_gpu)
    try:
        yield
    finally:
        _claims_tensors.reset(token)


class _HostGenerator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu")


def _refuse_graphs(*args: Any, **kwargs: Any) -> NoReturn:
    raise EmulationError("the emulator cannot capture a graph")


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


@contextlib.contextmanager
def host_as_gpu() -> Iterator[None]:
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": DEVICE.index + 1,
        "current_device": DEVICE.index,
        "current_stream": SimpleNamespace(cuda_stream=0, device=DEVICE, synchronize=_returning(None)),
        "get_device_properties": PROPERTIES,
        "get_device_name": PROPERTIES.name,
        "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
        "device": contextlib.nullcontext(),
        **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache")),
    }
    functions: dict[str, Any] = {name: _returning(answer) for name, answer in answers.items()}
    with (
        mock.patch.multiple(torch.cuda, **functions, CUDAGraph=_refuse_graphs),
        mock.patch.multiple(torch.version, hip="7.1.0", cuda=None),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", _returning(0), create=True),
        mock.patch.object(torch, "Generator", _HostGenerator),
        # Inductor would make code for the CPU, where the tensors really are.
        mock.patch.object(torch, "compile", lambda function=None, **options: function or (lambda inner: inner)),
        _HostAsGpu(),
    ):
        yield
