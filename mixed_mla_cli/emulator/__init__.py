"""Runs gfx950 machine code on the CPU. docs/check.md says what that shows.

    with emulating("gfx950") as gpu:
        out = mixed_mla.decode_paged(...)  # on CPU tensors
    assert not gpu.hazards
    gpu.launches[0].instructions("v_mfma")  # for each wave of each workgroup

From the host down: torch_device and triton_driver stand in for a GPU, and `gpu` takes their launches. `scheduler` runs
a kernel's blocks on cohorts of waves, `isa` says what each instruction does, and `hazards` watches.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from mixed_mla_cli.emulator.aiter.package import aiter_from, without_aiter
from mixed_mla_cli.emulator.errors import EmulationError, UnknownInstruction
from mixed_mla_cli.emulator.gpu import Gpu
from mixed_mla_cli.emulator.hazards import Hazard, HazardKind
from mixed_mla_cli.emulator.launch import Launch
from mixed_mla_cli.emulator.scheduler import Schedule
from mixed_mla_cli.emulator.torch_device import host_as_gpu, tensors_on_gpu

__all__ = [
    "TARGETS",
    "EmulationError",
    "Gpu",
    "Hazard",
    "HazardKind",
    "Launch",
    "UnknownInstruction",
    "emulating",
    "tensors_on_gpu",
]

TARGETS = ("gfx950",)


@contextlib.contextmanager
def emulating(
    target: str,
    *,
    aiter: Path | None = None,
    resident: int | None = None,
    reverse: bool = False,
    edit: Callable[[str], str] | None = None,
) -> Iterator[Gpu]:
    """Within the block, this thread's CPU tensors are on an MI355X, and Triton's kernels run in the emulator.

    aiter: a checkout whose kernels `import aiter` then runs.
    resident: the workgroups that run at once, as when other kernels hold most of the chip.
    reverse: start the last workgroup first.
    edit: changes each Triton kernel's assembly before it runs.
    """
    from mixed_mla_cli.emulator.triton_driver import triton_on  # Triton is optional for the rest of `check`

    if target not in TARGETS:
        raise ValueError(f"target: expected one of {TARGETS}, got {target!r}")
    if resident is not None and resident < 1:
        raise ValueError(f"resident: expected at least 1 workgroup, got {resident}")
    gpu = Gpu(Schedule(resident, reverse), edit)
    with triton_on(gpu), host_as_gpu(), aiter_from(aiter, gpu) if aiter else without_aiter():
        yield gpu
    gpu.raise_kept_error()
