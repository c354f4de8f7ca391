"""The facts about a device that choose a row."""

import functools
from typing import Any, NamedTuple

import torch


class DeviceInfo(NamedTuple):
    name: str  # as the driver reports it, such as "NVIDIA H100 80GB HBM3"
    arch: str  # "sm90", "gfx950", "cpu" and so on
    processors: int  # SMs or CUs
    shared_bytes: int  # the most shared memory (LDS on AMD) that one program may use

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


CPU = DeviceInfo("CPU", "cpu", 4, 2**30)  # a few processors, so that Triton's interpreter splits sequences too

# Stand-ins for compiling and bundling where the GPU is absent.
KNOWN_DEVICES = {
    "gfx950": DeviceInfo("AMD Instinct MI355X", "gfx950", 256, 160 * 1024),
    "gfx942": DeviceInfo("AMD Instinct MI300X", "gfx942", 304, 64 * 1024),
    "sm90": DeviceInfo("NVIDIA H100", "sm90", 132, 227 * 1024),
    "sm80": DeviceInfo("NVIDIA A100", "sm80", 108, 163 * 1024),
}


@functools.cache
def describe_device(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":
        return CPU
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # not every ROCm build of torch reports the size of LDS
        arch = gpu.gcnArchName.partition(":")[0]
        return DeviceInfo(gpu.name, arch, gpu.multi_processor_count, (160 if arch == "gfx950" else 64) * 1024)
    arch = f"sm{gpu.major}{gpu.minor}"
    return DeviceInfo(gpu.name, arch, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
