"""The features of `decode` and `decode_paged`, their torch operators, and their documented examples."""

from dataclasses import replace

import pytest
import torch
from cases import assert_correct, make_case

from mixed_mla import TorchRow, TritonRow
from mixed_mla.backends import torch_backend

LAYOUTS = pytest.mark.parametrize("page_size", [None, 16], ids=["ragged", "paged"])
FEATURES = {
    "one-token-pages": {"page_size": 1},
    "odd-pages": {"page_size": 5},
    "64-token-pages": {"page_size": 64},
    "huge-pages": {"page_size": 1000},
    "one-head": {"heads": 1, "q_lens": 8},
    "two-queries": {"q_lens": 2},
    "most-rows": {"heads": 128, "q_lens": 8},
    "fp16": {"kv_format": "bf16", "kv_dtype": torch.float16, "q_dtype": torch.float16},
    "fp16-q-bf16-cache": {"kv_format": "bf16", "q_dtype": torch.float16},
    "fp16-q-fp8-cache": {"q_dtype": torch.float16},
    "fnuz": {"kv_dtype": torch.float8_e4m3fnuz},
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("feature", FEATURES)
def test_feature_with_the_default_row(feature, where):
    case = make_case([1500, 0, 3, 130], device=where, **FEATURES[feature])
    assert_correct(case, *case.run())


@pytest.mark.interpreter
@pytest.mark.parametrize("feature", FEATURES)
def test_feature_in_the_interpreter(feature):
    case = make_case([40, 3], **({"heads": 37, "q_lens": 2} if feature == "most-rows" else FEATURES[feature]))
    assert_correct(case, *case.run(TritonRow(kv_format=case.kv_format, programs=2, tile=32)))


@pytest.mark.gpu
@LAYOUTS
def test_the_torch_backend_on_a_gpu(page_size):
    for kv_format in ("bf16", "fp8", "mxfp4"):
        case = make_case([9000, 0, 3], 2, 3, kv_format, page_size, "cuda")
        assert_correct(case, *case.run(TorchRow(kv_format=kv_format)))


def test_the_torch_backend_batches_short_sequences_and_cuts_long_ones(monkeypatch):
    gathers, gather = [], torch_backend._gather_keys
    monkeypatch.setattr(torch_backend, "_gather_keys", lambda *args: gathers.append(args[1].numel()) or gather(*args))
    case = make_case([20_000] + [10] * 100)
    assert_correct(case, *case.run())
    assert len(gathers) == 4 and max(gathers) <= 8192


def memcheck(page_size):
    """Run with PYTORCH_NO_CUDA_MEMORY_CACHING=1, so that the sanitizer knows where each tensor ends."""
    case = make_case([0, 700, 1, 65, 33], 1, 16, "fp8", page_size, "cuda", margin=0)
    first, second = (tensor.clone() for tensor in case.index)
    if page_size:
        first[1, 3], first[3, 0], second[4] = len(case.kv), -1, 10_000
    else:
        first[-1], second[0], second[-1] = 99, -5, len(case.kv) + 1
    for row in (None, TritonRow(programs=61, tile=32)):
        for each in (case, case.with_index(first, second)):
            assert_correct(each, *each.run(row))


@pytest.mark.gpu
def test_memcheck_ragged():
    memcheck(None)


@pytest.mark.gpu
def test_memcheck_paged():
    memcheck(16)


@LAYOUTS
def test_out_is_returned(page_size, device):
    case = make_case([40, 7], page_size=page_size, device=device)
    room = case.q.new_full((4, *case.q.shape[1:-1], 512), 7)
    out = room[1:3]
    assert case.call(out=out) is out
    assert_correct(case, out)
    assert (room[::3] == 7).all()


def test_mxfp4_as_plain_bytes_with_unpadded_scales(device):
    case = make_case([40, 7], kv_format="mxfp4", device=device)
    scales = case.kv_scale.view(torch.uint8)[: len(case.kv), :18].contiguous()
    case = replace(case, kv=case.kv.view(torch.uint8), kv_scale=scales)
    assert_correct(case, *case.run())


@pytest.mark.gpu
def test_a_scale_on_the_gpu_is_read_there():
    case, sm_scale = make_case([300, 70], page_size=16, device="cuda"), torch.zeros((), device="cuda")
    for case.sm_scale in (0.1, 0.02):
        assert_correct(case, case.call(sm_scale=sm_scale.fill_(case.sm_scale)))
