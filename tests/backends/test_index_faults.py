"""Faults of page lists, top-k lists, int64 indices and sinks, on every backend. Each layout is one kernel variant."""

import math

import pytest
import torch
from cases import assert_correct, make_case, poison

from mixed_mla import TorchRow, TritonRow

BIG = 2**32  # an index that is in range again if it is cut to 32 bits


@pytest.fixture(
    params=[
        "torch",
        pytest.param("interpreter", marks=pytest.mark.interpreter),
        pytest.param("default", marks=pytest.mark.gpu),
    ]
)
def runner(request):
    return request.param


def case_for(runner, kv_lens, layout, **options):
    device = "cuda" if runner == "default" else "cpu"
    options = {"heads": 2, "page_size": 8, "index_dtype": torch.int64, "topk_lens": True, **options}
    return make_case(kv_lens, layout=layout, device=device, **options)


def nan_sequences(runner, case):
    """Checks the result, and returns which queries are NaN."""
    row = {"torch": TorchRow(), "interpreter": TritonRow(programs=3, tile=32), "default": None}[runner]
    out, lse = case.run(row)
    assert_correct(case, out, lse)
    return out.flatten(0, -3).isnan().flatten(1).all(1).nonzero()[:, 0].tolist()


def test_a_bad_page_list_spoils_its_sequence_alone(runner):
    case = case_for(runner, [20, 20, 20, 20, 20, 20, 0, 9], "page_list")
    starts = case.index[1].tolist()
    case.kv_indices[starts[0] + 2] = -1
    case.kv_indices[starts[1]] += BIG
    case.kv_indices[starts[3] + 1] = len(case.kv)
    case.kv_lens[4], case.kv_lens[5] = 20 + BIG, -1
    case.index[1][-1] = len(case.kv_indices) + 1
    assert nan_sequences(runner, case) == [0, 1, 3, 4, 5, 7]


def test_a_length_may_fill_its_pages_and_no_more(runner):
    case = case_for(runner, [16, 16, 16], "page_list", margin=0)
    case.kv_lens[0] = 17
    assert nan_sequences(runner, case) == [0]


def test_top_k_lists_with_no_token_or_a_bad_one(runner):
    case = case_for(runner, [0, 70, 9, 9, 9, 9, 9, 9, 9], "topk", kv_format="fp8_ds_mla")
    indices, lens = case.index
    indices[2, 0], indices[3, 11], indices[4, 5] = -2, case.kv.shape[:2].numel(), BIG - 1
    lens[5], lens[6], lens[7] = indices.size(1) + 1, -1, 0
    indices[5].clamp_(-1, -1)
    assert nan_sequences(runner, case) == [2, 3, 4, 5, 6]


def test_a_token_that_is_not_listed_never_counts(runner):
    case = case_for(runner, [40, 5], "topk", kv_format="fp8_ds_mla")
    indices, last = case.index[0], case.kv.shape[:2].numel() - 1
    indices[(indices == 0) | (indices == last)] = -1  # where a kernel might look in place of -1
    poison(case, [0, last])
    assert nan_sequences(runner, case) == []


def test_sinks_that_are_infinite_or_far_from_the_scores(runner):
    case = case_for(runner, [70, 0, 1], "page_list", heads=5, sinks=True)
    case.sinks[:4] = torch.tensor([-math.inf, math.inf, -1000, 1000])
    assert nan_sequences(runner, case) == []


def test_without_the_mask_queries_may_outnumber_keys(runner):
    case = case_for(runner, [1, 0, 33], "page_list", q_lens=[4, 2, 3], causal=False)
    assert nan_sequences(runner, case) == []
    case.index[0][1] += BIG
    assert nan_sequences(runner, case) == list(range(9))
