"""The facts about a device that choose a row."""

import functools
from typing import NamedTuple

import torch


class DeviceInfo(NamedTuple):
    name: str  # as the driver reports it, such as "NVIDIA H100 80GB HBM3"
    arch: str  # "sm90", "gfx950", "cpu" and so on
    processors: int  # SMs or CUs

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


CPU = DeviceInfo("CPU", "cpu", 4)  # a few processors, so that Triton's interpreter splits sequences too

# Stand-ins for compiling and bundling where the GPU is absent.
KNOWN_DEVICES = {
    "gfx950": DeviceInfo("AMD Instinct MI355X", "gfx950", 256),
    "gfx942": DeviceInfo("AMD Instinct MI300X", "gfx942", 304),
    "sm90": DeviceInfo("NVIDIA H100", "sm90", 132),
    "sm80": DeviceInfo("NVIDIA A100", "sm80", 108),
}


@functools.cache
def describe_device(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":
        return CPU
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return DeviceInfo(gpu.name, arch, gpu.multi_processor_count)
