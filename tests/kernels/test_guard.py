"""The launch that follows aiter's, in a batch with more slices to combine than it has programs."""

from dataclasses import replace

import aiter_double
import pytest
from cases import assert_correct, make_case

import submission
from mixed_mla import AiterSplitRow
from mixed_mla.api import competition
from mixed_mla.backends import aiter_backend
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.heuristics.defaults import guard_row


@pytest.mark.interpreter
def test_a_program_goes_on_from_one_sequence_to_the_next(monkeypatch, request):
    monkeypatch.setattr(competition, "describe_device", lambda _: KNOWN_DEVICES["gfx950"])
    monkeypatch.setattr(aiter_backend, "guard_row", lambda problem: replace(guard_row(problem), programs=2))
    double = aiter_double.install()
    request.addfinalizer(aiter_double.uninstall)
    case, row = make_case([256] * 3, kv_format="bf16", margin=0), AiterSplitRow(kv_format="bf16", splits=2)
    assert_correct(case, submission.run_row(case.competition_data(), row), bound=row.error_bound)
    assert double.launches == ["stage1"]
