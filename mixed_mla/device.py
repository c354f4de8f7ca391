"""The facts about a device that choose a row."""

import functools
from typing import NamedTuple

import torch


class Machine(NamedTuple):
    name: str  # as the driver reports it, such as "NVIDIA H100 80GB HBM3"
    arch: str  # "sm90", "gfx950", "cpu" and so on
    processors: int  # SMs or CUs

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


CPU = Machine("CPU", "cpu", 4)  # a few processors, so that Triton's interpreter splits sequences too

# Stand-ins for compiling and bundling where the GPU is absent.
KNOWN_MACHINES = {
    "gfx950": Machine("AMD Instinct MI355X", "gfx950", 256),
    "gfx942": Machine("AMD Instinct MI300X", "gfx942", 304),
    "sm90": Machine("NVIDIA H100", "sm90", 132),
    "sm80": Machine("NVIDIA A100", "sm80", 108),
}


@functools.cache
def machine_of(device: torch.device) -> Machine:
    if device.type != "cuda":
        return CPU
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return Machine(gpu.name, arch, gpu.multi_processor_count)
