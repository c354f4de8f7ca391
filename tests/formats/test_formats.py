"""The quantisers follow the competition's recipes bit for bit, and `dequantize` reads every format."""

import math

import pytest
import torch
from cases import make_case, same_bits, stored_keys

from mixed_mla import dequantize, quantize_fp8, quantize_fp8_ds_mla, quantize_mxfp4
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


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "fp8_ds_mla", "mxfp4"])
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
        ("^scale must be positive", lambda: quantize_fp8(x, scale=0)),
        (r"^x must be .*576\), got", lambda: quantize_fp8_ds_mla(x[..., :512])),
        ("^kv_scale must be", lambda: dequantize(quantize_fp8(x)[0], x)),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_fp8_with_a_fixed_scale_saturates_and_keeps_what_is_not_finite_apart(device):
    x = torch.zeros(2, 576, dtype=torch.bfloat16, device=device)
    x[0, :3], x[1, :3] = torch.tensor([1, -1e38, 1000]), torch.tensor([math.nan, math.inf, 4])
    for given in (0.5, torch.tensor(0.5, device=device)):
        values, scale = quantize_fp8(x, torch.float8_e4m3fn, scale=given)
        assert (scale.tolist(), values.float()[0, :3].tolist()) == ([0.5], [2, -448, 448])
        assert values.float()[1, :3].nan_to_num(7, 9).tolist() == [7, 7, 8]
    assert quantize_fp8(x[1:], torch.float8_e4m3fn)[1].item() == pytest.approx(4 / 448, rel=0.01)


def test_the_656_byte_row_byte_by_byte(device):
    x = torch.zeros(1, 576, device=device)
    x[0, [0, 1, 128, 384, 385, 512, 575]] = x.new_tensor([448, -1, 112, math.nan, 896, 1e30, -3])
    [row] = quantize_fp8_ds_mla(x)
    assert row[[0, 1, 128, 384, 385]].tolist() == [0x7E, 0xB8, 0x7E, 0x7F, 0x7E]
    assert row[512:528].view(torch.float32).tolist() == pytest.approx([1, 0.25, 2**-126, 2])
    assert same_bits(row[528:], x[0, 512:].bfloat16())


def test_288_bytes_are_told_apart_by_their_scale(device):
    for quantize, columns in ((quantize_fp8, 288), (quantize_mxfp4, 576)):
        rows, scale = quantize(torch.randn(3, columns, device=device))
        assert same_bits(dequantize(rows.view(torch.uint8), scale), dequantize(rows, scale))


def test_layouts_that_the_kernels_cannot_read_give_the_same_cache(device):
    x = torch.randn(576, 7, 5, device=device).bfloat16().permute(1, 2, 0)
    assert all(map(same_bits, quantize_mxfp4(x), quantize_mxfp4(x.contiguous())))
