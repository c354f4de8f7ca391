"""The corners of the masks, the online softmax and the block scales, which each main loop writes for itself."""

import math

import pytest
import torch
from cases import assert_correct, make_case, poison
from ptx.hopper import EmulatedHopper

from mixed_mla import CDNA4Row, HopperRow, TritonRow
from mixed_mla_cli.emulator import emulating


def loops(*row_types):
    marks = [pytest.mark.interpreter if each is TritonRow else pytest.mark.compiled for each in row_types]
    cases = [pytest.param(each, marks=mark, id=each.__name__) for each, mark in zip(row_types, marks, strict=True)]
    return pytest.mark.parametrize("row_type", cases)


def check(case, row_type):
    """On the CPU. The cases keep to variants that other tests compile too."""
    row = row_type(kv_format=case.kv_format, programs=1)
    if row_type is CDNA4Row:
        with emulating("gfx950") as gpu:
            out, lse = case.run(row)
        assert list(map(str, gpu.hazards)) == []
    else:
        with pytest.MonkeyPatch.context() as patch:
            if row_type is HopperRow:
                EmulatedHopper(patch)
            out, lse = case.run(row)
    assert_correct(case, out, lse)
    return out


@loops(TritonRow, HopperRow, CDNA4Row)
@pytest.mark.parametrize("page_size", [None, 64], ids=["ragged", "paged"])
def test_the_causal_mask_reaches_into_a_full_tile(row_type, page_size):
    check(make_case([128, 129], q_lens=3, heads=5, page_size=page_size, q_gain=0.5), row_type)


@loops(TritonRow, HopperRow, CDNA4Row)
def test_a_score_that_leads_by_more_than_an_exponent_holds(row_type):
    """By 2 ** 128, 2 ** 256, 2 ** 512 or 2 ** 1024, and a little more."""
    case = make_case([70], q_gain=0.0, margin=0)
    case.kv_scale.fill_(1.0)
    case.sm_scale = math.log(2)
    case.kv.view(torch.uint8)[:, 0, 574:] = 0
    case.kv[37, 0, 574:] = 1
    case.q[0, :, 574], case.q[0, :, 575] = 128 << torch.arange(16) // 4, torch.arange(16) % 4
    check(case, row_type)


@loops(TritonRow, HopperRow)
def test_nan_in_q_leaves_a_list_of_gaps_at_zero(row_type):
    case = make_case([0, 9], kv_format="fp8_ds_mla", layout="topk", page_size=64, topk_lens=True)
    case.q[0] = math.nan
    assert not check(case, row_type)[0].any()


@loops(TritonRow, HopperRow)
def test_fp8_ds_mla_scales_of_zero(row_type):
    case = make_case([20], kv_format="fp8_ds_mla", layout="topk", page_size=64, topk_lens=True)
    scales = case.kv.view(torch.uint8).view(-1, 656)[:, 512:528].view(torch.float32)
    slots = case.slots(0)
    scales[slots[:4], range(4)] = scales[slots[4]] = 0
    check(case, row_type)


@loops(HopperRow)
@pytest.mark.parametrize("page_size", [None, 16], ids=["ragged", "paged"])
def test_an_mxfp4_scale_of_nan_spoils_its_sequence_alone(row_type, page_size):
    case = make_case([20, 20, 9], kv_format="mxfp4", page_size=page_size)
    poison(case, case.slots(0)[7:8], slice(300, 301))
    poison(case, case.slots(1)[7:8], slice(574, 575))
    assert check(case, row_type).isnan().flatten(1).all(1).tolist() == [True, True, False]
