"""Fences and acquires, without which the answer is still right on the CPU, and nearly always on a GPU."""

import numpy as np
import pytest
from cases import assert_correct, make_case
from ptx import machine
from ptx.hopper import EmulatedHopper

from mixed_mla import HopperRow, TritonRow
from mixed_mla.kernels.portable.variant import PortableVariant
from mixed_mla_cli.emulator import emulating

pytestmark = pytest.mark.compiled


def test_programs_that_wait_for_each_other_acquire_the_partials(monkeypatch):
    """Only NVIDIA GPUs may wait, but the protocol is shared, and only gfx950's emulator follows memory ordering."""
    monkeypatch.setattr(PortableVariant, "unsupported_reason", classmethod(lambda *_: None))
    case = make_case([700, 130])
    for resident in (None, 2):
        with emulating("gfx950", resident=resident) as gpu:
            results = case.run(TritonRow(programs=5, merge="wait"))
        assert list(map(str, gpu.hazards)) == []
        assert_correct(case, *results)


class FencedWarpgroup(machine.Warpgroup):
    """wgmma reads shared memory through the async proxy, so each byte must have been there at the last proxy fence."""

    def run_fence(self, modifiers, operands):
        if modifiers[:2] == ["proxy", "async"]:
            self.block.fenced = self.block.shared.copy()

    def shared_operand(self, *arguments):
        operand = super().shared_operand(*arguments)
        indices, data = self.operands[-1]
        assert np.array_equal(self.block.fenced[indices], data), "an operand was written after the last fence"
        return operand


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_format": "bf16"}, {"page_size": 64}, {"kv_format": "bf16", "page_size": 64, "heads": 64}],
    ids=["single-fp8", "single-bf16", "fp8", "bf16-wide"],
)
def test_the_hopper_loops_fence_what_the_tensor_cores_read(monkeypatch, options):
    monkeypatch.setattr(machine, "Warpgroup", FencedWarpgroup)
    monkeypatch.setattr(machine, "_NO_EFFECT", set(machine._NO_EFFECT) - {"fence"})
    EmulatedHopper(monkeypatch)
    case = make_case([270, 70], **options)
    assert_correct(case, *case.run(HopperRow(kv_format=case.kv_format, programs=1)))
