"""A main loop under a release of Triton that it has not run with is tried, and compared with the portable loop."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
from cases import assert_correct, make_case

from mixed_mla import HopperRow
from mixed_mla.backends import triton_backend
from mixed_mla.kernels import planning
from mixed_mla.kernels.common import variant
from mixed_mla.kernels.portable.variant import PortableVariant
from mixed_mla.rows import KV_FORMATS


@dataclass(frozen=True, kw_only=True)
class Untested(PortableVariant):
    """Stands in for the Hopper loop, which the interpreter cannot run."""

    row_type: ClassVar[type] = HopperRow
    unsupported_reason = classmethod(lambda cls, problem, row: None)
    configure = classmethod(lambda cls, problem, row, inputs: cls(**inputs, block_n=256))
    is_tested = classmethod(lambda cls: False)


@pytest.fixture(autouse=True)
def no_trials_yet(monkeypatch):
    monkeypatch.setattr(triton_backend, "_trial_failures", {})


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(planning, "MAIN_LOOPS", (Untested, PortableVariant))
    triton_backend._loaded_kernel.cache_clear()
    yield Untested
    triton_backend._loaded_kernel.cache_clear()


@pytest.mark.interpreter
def test_a_loop_that_agrees_is_used_and_tried_once(untested, monkeypatch):
    case = make_case([40, 3], heads=2, kv_format="mxfp4")
    assert_correct(case, *case.run(HopperRow(programs=2)))
    monkeypatch.setattr(triton_backend, "trial_failure", lambda *_: "tried twice")
    other = make_case([7], heads=2, kv_format="mxfp4")
    assert_correct(other, *other.run(HopperRow(programs=1)))


@pytest.mark.interpreter
def test_a_loop_that_disagrees_is_refused(untested, monkeypatch):
    monkeypatch.setattr(untested, "acc_gain", property(lambda variant: 2.0**20), raising=False)  # overflows fp16
    with pytest.raises(ValueError, match=r"under Triton 3.*from the portable loop's"):
        make_case([40], heads=2).run(HopperRow(programs=2))


@pytest.mark.interpreter
def test_a_loop_that_does_not_compile_is_refused(untested, monkeypatch):
    monkeypatch.setattr(untested, "kernel", lambda variant: __import__("triton.no_such_module"), raising=False)
    with pytest.raises(ValueError, match="does not compile: ModuleNotFoundError"):
        make_case([40], heads=2).run(HopperRow(programs=2))


@pytest.mark.gpu
@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_the_hopper_loop_passes_its_trial(kv_format, monkeypatch):
    monkeypatch.setattr(variant, "_TESTED_RELEASES", ())
    case = make_case([300, 5], kv_format=kv_format, device="cuda")
    assert_correct(case, *case.run())
    assert not any(triton_backend._trial_failures.values())
