"""The quantisers follow the competition's recipes bit for bit, and `dequantize` reads every format."""

import math

import pytest
import torch
from cases import make_case, same_bits, stored_keys

from mixed_mla import dequantize, quantize_fp8, quantize_mxfp4
from mixed_mla.formats import chunked as formats


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(formats, "_CPU_CHUNK_SLOTS", 32)
    monkeypatch.setattr(formats, "_GPU_CHUNK_SLOTS", 32)


@pytest.mark.parametrize("slots", [(100, 1), (9, 7, 1), (2, 50, 1)])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fp8_divides_in_bf16(slots, dtype, device):
    x = torch.randn(*slots, 576, device=device).bfloat16()
    largest = torch.finfo(dtype).max
    step = x.abs().max() / largest
    values, scale = quantize_fp8(x, dtype)
    assert same_bits(values, (x / step).clamp(-largest, largest).to(dtype))
    assert (values.shape, scale.dtype, scale.tolist()) == (x.shape, torch.float32, [step.item()])


def test_mxfp4_rounds_ties_away_and_packs_the_even_column_low(device):
    x = torch.zeros(1, 1, 576, dtype=torch.bfloat16, device=device)
    x[0, 0, :10] = torch.tensor([0.25, -0.75, 1.25, 1.75, 2.5, -3.5, 5, 6.5, 0.24, -4.9])
    x[0, 0, 32::32][:4] = torch.tensor([1.74, 1.75, 2.0**100, 2.0**-126])
    values, scales = quantize_mxfp4(x)
    assert (values.dtype, values.shape) == (torch.float4_e2m1fn_x2, (1, 1, 288))
    assert (scales.dtype, scales.shape, scales.stride()) == (torch.float8_e8m0fnu, (256, 24), (24, 1))
    assert values.view(torch.uint8)[0, 0, :5].tolist() == [0xA1, 0x43, 0xE5, 0x77, 0xE0]
    assert scales.view(torch.uint8)[0, :6].tolist() == [127, 125, 126, 225, 0, 0]
    assert dequantize(values, scales)[0, 0, 32::32][:4].tolist() == [1.5, 2, 2.0**100, 2.0**-126]


@pytest.mark.parametrize("quantize, error", [(quantize_fp8, 0.03), (quantize_mxfp4, 0.12)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_round_trip(quantize, error, dtype, device):
    x = torch.randn(50, 3, 1, 576, device=device).to(dtype).transpose(0, 1)
    assert (dequantize(*quantize(x), torch.float32) - x).norm() < error * x.float().norm()
    assert not dequantize(*quantize(x * 0)).any()
    assert dequantize(*quantize(x[:0])).shape == (0, 50, 1, 576)
    for wild in (math.nan, math.inf):
        x[1, 2, 0, 3] = wild
        assert dequantize(*quantize(x)).isnan().any(-1).nonzero().tolist() == [[1, 2, 0]]


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("page_size", [None, 5, 40])
def test_dequantize_is_exact(kv_format, page_size, device):
    case = make_case([70, 9], kv_format=kv_format, page_size=page_size, device=device)
    values = dequantize(case.kv, case.kv_scale, torch.float64).view(-1, 576)
    torch.testing.assert_close(values, stored_keys(case, range(len(values))), rtol=0, atol=0, equal_nan=True)


def test_bad_arguments_are_named():
    x = torch.zeros(4, 1, 576)
    for message, call in (
        ("^x must be .* got torch.int32", lambda: quantize_fp8(x.int())),
        (r"^x must be .* \(4, 1, 500\)", lambda: quantize_mxfp4(x[..., :500])),
        ("^dtype must be", lambda: quantize_fp8(x, torch.float8_e5m2)),
        ("^dtype must be", lambda: dequantize(x.bfloat16(), dtype=torch.int8)),
        ("^kv_scale must be", lambda: dequantize(quantize_fp8(x)[0], x)),
    ):
        with pytest.raises(ValueError, match=message):
            call()
