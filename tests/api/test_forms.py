"""Every form in which an engine may hold its tensors, in every layout and format."""

from dataclasses import replace

import pytest
import torch
from cases import LAYOUTS, assert_correct, make_case

from mixed_mla import TorchRow
from mixed_mla.formats.registry import KV_FORMATS

FORMS = {
    "plain": {},
    "512+0": {"widths": (512, 0)},
    "512+0-in-pairs": {"widths": (512, 0), "q_pair": True, "kv_pair": True},
    "256+64": {"widths": (256, 64), "kv_format": "mxfp4"},
    "256+32-as-bytes": {"widths": (256, 32), "kv_dtype": torch.uint8},
    "256+32-mxfp4": {"widths": (256, 32), "kv_format": "mxfp4", "kv_dtype": torch.uint8, "q_pair": True},
    "q-pair": {"q_pair": True},
    "kv-pair": {"kv_pair": True, "page_padding": 32},
    "kv-pair-bf16": {"kv_pair": True, "kv_format": "bf16"},
    "fp8-q": {"q_dtype": torch.float8_e4m3fn},
    "float-scales": {"q_dtype": torch.float8_e4m3fn, "q_pair": True, "float_scales": True},
    "int64": {"index_dtype": torch.int64, "topk_lens": True},
    "not-causal": {"causal": False},
    "sinks": {"sinks": True},
    "656-as-fp8": {"kv_format": "fp8_ds_mla", "kv_dtype": torch.float8_e4m3fn, "page_padding": 48, "rope_gain": 9},
    "256-heads": {"heads": 256},
}


def check_cold_and_warm(layout, **options):
    for seed in range(2):
        options = {"q_lens": 2, "heads": 3, "page_size": None if layout == "ragged" else 4, **options, "seed": seed}
        case = make_case([21, 0, 1, 8], layout=layout, **options)
        assert_correct(case, *case.run(TorchRow()))
        assert not case.call().isnan().any()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form(layout, form):
    check_cold_and_warm(layout, **FORMS[form])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_each_format(layout, kv_format):
    check_cold_and_warm(layout, kv_format=kv_format, q_lens=1, page_size=None if layout == "ragged" else 1)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize("causal", [True, False])
def test_ragged_queries(layout, causal):
    check_cold_and_warm(layout, q_lens=[3, 1, 2, 0], causal=causal)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cache_without_its_unit_axes(layout):
    case = make_case([21, 8], heads=2, layout=layout, page_size=1)
    kv, name = case.kv.flatten(0, -2), list(case.arguments)[1]
    for spelling in (kv, kv[:, None], kv[:, None, None]):
        assert_correct(case, case.call(**{name: spelling}))


def test_queries_with_no_offsets():
    paged, ragged = make_case([21, 8], heads=2, page_size=4), make_case([21, 8], 3, heads=2)
    for case in (replace(paged, q=paged.q[:, 0]), replace(ragged, q=ragged.q.unflatten(0, (2, 3)))):
        case.index = case.index if case.paged else (None, case.index[1])
        assert_correct(case, *case.run())


def test_top_k_lists_as_engines_shape_them():
    case = make_case([21, 8], 3, heads=2, layout="topk", page_size=4, topk_lens=True)
    indices, lens = (index.flatten(0, 1) for index in case.index)
    lens_by_sequence = case.index[1][:, :1].expand(2, 3)
    for options in ({"indices": indices[:, None], "topk_lens": lens}, {"topk_lens": lens_by_sequence}) * 2:
        assert_correct(case, case.call(**options))


def test_fp8_queries_may_fill_a_float16_output():
    case = make_case([21, 8], heads=2, q_dtype=torch.float8_e4m3fn)
    out = case.call(out=torch.empty(2, 2, 512, dtype=torch.float16))
    assert out.dtype is torch.float16 and case.call().dtype is case.call().dtype is torch.bfloat16
    assert_correct(case, out.bfloat16())
