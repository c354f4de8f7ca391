"""Every form in which an engine may hold its tensors, in every layout and format."""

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
