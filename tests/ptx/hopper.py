"""Makes the library take CPU tensors for an H100's, and run their kernels from PTX."""

import functools
import sys

import torch

from mixed_mla.backends import triton_backend
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.kernels.compiling import compile_variant
from ptx import machine
from ptx.program import parse


@functools.cache
def _compiled(variant):
    kernel = compile_variant(variant)
    return parse(kernel.asm["ptx"]), kernel.metadata.shared


class EmulatedHopper:
    """`resident` programs run at once, or all if it is None. `sync_slots` has what each launch left in them."""

    def __init__(self, monkeypatch, processors=5):
        self.resident, self.sync_slots = None, []
        device = KNOWN_DEVICES["sm90"]._replace(name="Emulated", processors=processors)
        for name, module in list(sys.modules.items()):
            if name.startswith("mixed_mla.") and ".formats" not in name and hasattr(module, "describe_device"):
                monkeypatch.setattr(module, "describe_device", lambda _: device)
        monkeypatch.setattr(triton_backend, "_loaded_kernel", lambda variant, device: self)

    def __getitem__(self, grid):
        def run(params, variant):
            program, shared_bytes = _compiled(variant)
            params.workspace.fill_(0xFF)
            machine.launch(program, grid, shared_bytes, params, self.resident, seed=len(self.sync_slots))
            self.sync_slots.append(params.workspace.view(torch.int64)[: grid[0] * grid[1] * 8].clone())

        return run
