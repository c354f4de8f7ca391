"""The kernels find Q, the cache and their scales in whatever form the caller holds them, and read nothing else."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl
from cases import LAYOUTS, assert_correct, make_case

from mixed_mla import TritonRow
from mixed_mla.backends.triton_backend import triton_plan
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.kernels.portable import loop
from mixed_mla.problem import Shape
from mixed_mla.runtime.meta import meta_problem

FP8 = torch.float8_e4m3fn


def check(case, programs=2):
    out, lse = case.run(TritonRow(kv_format=case.kv_format, programs=programs, tile=16))
    assert_correct(case, out, lse)
    return out


def test_scales_are_taken_as_aligned_only_if_every_row_is():
    problem = meta_problem(Shape(1, 4), "mxfp4", KNOWN_DEVICES["sm90"])

    def alignment(offset, stride):
        scales = torch.empty(256, dtype=torch.uint8).as_strided((4, 18), (stride, 1), offset)
        moved = replace(problem, tensors=problem.tensors._replace(kv_scale=scales))
        return triton_plan(moved, TritonRow(kv_format="mxfp4", programs=1)).variants[0].scale_alignment

    for offset in range(9):
        for stride in range(18, 25):
            assert offset % alignment(offset, stride) == stride % alignment(offset, stride) == 0
    assert alignment(8, 24) == 8


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scales_as_numbers_and_rope_columns_apart_on_pages_that_tiles_straddle(layout):
    forms = {"q_dtype": FP8, "float_scales": True, "q_pair": True, "kv_pair": True, "page_padding": 32}
    check(make_case([60, 9], heads=2, layout=layout, page_size=None if layout == "ragged" else 24, **forms))


@pytest.mark.interpreter
def test_nan_in_an_fp8_q_spoils_its_row_alone():
    case = make_case([20], heads=3, q_dtype=FP8)
    case.q.view(torch.uint8)[0, :2, 7] = torch.tensor([0x7F, 0xFF], dtype=torch.uint8)
    assert check(case, 1).isnan().all(-1).tolist() == [[True, True, False]]


@pytest.mark.interpreter
def test_the_page_after_the_last_is_out_of_bounds_however_late_it_is_listed(monkeypatch):
    """Memory holds a good page there, so only the check can bring NaN."""
    monkeypatch.setattr(loop, "_IDS_A_STEP", tl.constexpr(2))
    case = make_case([24, 16], heads=1, page_size=8, margin=0)
    case = replace(case.with_index([[0, 1, 4], [2, 3, 4]], [24, 16]), kv=case.kv[:4])
    assert check(case, 1).isnan().flatten(1).all(1).tolist() == [True, False]


@pytest.mark.interpreter
@pytest.mark.parametrize("page_size", [None, 16], ids=["ragged", "paged"])
def test_tokens_beyond_4_gib(page_size):
    """Nothing before them is touched, so the cache takes address space and no memory."""
    case = make_case([20, 9], heads=1, page_size=page_size)
    skipped = 2**32 // case.kv[0].nbytes + 1
    far = case.kv.new_empty(skipped + len(case.kv), *case.kv.shape[1:])
    far[skipped:] = case.kv
    first, second = case.index
    check(replace(case, kv=far, index=(first + skipped, second) if page_size else (first, second + skipped)))
