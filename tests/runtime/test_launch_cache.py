"""A repeated call skips its checks. It must still read the new tensors, and notice any change of layout."""

from dataclasses import replace

import pytest
import torch
from cases import assert_correct, make_case

import submission
from mixed_mla import TritonRow
from mixed_mla.api import decode as library
from mixed_mla.runtime import launch_cache as warm
from mixed_mla.runtime import tables

pytest.importorskip("triton")

ROW = TritonRow(programs=3, tile=32)


@pytest.mark.parametrize("page_size", [None, 16], ids=["ragged", "paged"])
def test_a_repeated_call_reads_new_values_and_lengths_without_checking_again(page_size, device, monkeypatch):
    first, second = (make_case(lens, page_size=page_size, device=device, seed=lens[0]) for lens in ([40, 9], [9, 40]))
    earlier = first.call(row=ROW, return_lse=True)
    monkeypatch.setattr(library, "prepare_library_call", None)
    assert_correct(second, *second.call(row=ROW, return_lse=True))
    assert_correct(first, *earlier)


def test_a_change_of_layout_or_setting_is_noticed(device):
    case = make_case([40, 9], heads=2, device=device)
    case.call(row=ROW)
    shifted = torch.cat([case.q.new_zeros(1), case.q.flatten()])[1:].view_as(case.q)
    heads_first = case.q.transpose(0, 1).contiguous().transpose(0, 1)
    for changed in (replace(case, q=shifted), replace(case, q=heads_first), replace(case, sm_scale=0.01)):
        for _ in ("cold", "warm"):
            assert_correct(changed, changed.call(row=ROW))
    with pytest.raises(ValueError, match="^kv_indptr must be"):
        replace(case, index=(case.index[0], case.index[1].float())).call(row=ROW)
    with pytest.raises(ValueError, match="^kv must be 16-byte aligned"):
        kv = case.kv.view(torch.uint8).flatten()
        replace(case, kv=torch.cat([kv[:1], kv])[1:].view(case.kv.dtype).view_as(case.kv)).call(row=ROW)


def test_custom_kernel_notices_a_change_of_config_or_table(device, monkeypatch):
    case = make_case([32, 32], device=device, margin=0)
    monkeypatch.setattr(submission, "TABLES", {"any": {(2, 32): ROW}})
    monkeypatch.setattr(tables, "table_name_for", lambda device_info, names: "any")
    for changed in (case, case, replace(case, sm_scale=0.01)):
        assert_correct(changed, submission.custom_kernel(changed.competition_data()))
    assert len(warm.warm_calls) == 2
    submission.TABLES["any"][2, 32] = replace(ROW, programs=1)
    submission.custom_kernel(case.competition_data())
    assert len(warm.warm_calls) == 3


def test_only_so_many_calls_are_remembered(device, monkeypatch):
    monkeypatch.setattr(warm, "MAX_WARM_CALLS", 2)
    case = make_case([5], heads=1, device=device)
    for step in range(5):
        case.call(row=ROW, sm_scale=step / 10)
        assert 1 <= len(warm.warm_calls) <= 2
