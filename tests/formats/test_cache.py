"""The cache's kernels give the bytes of the torch code: in the interpreter, on a GPU, and as gfx950 machine code."""

import contextlib
import functools
import math
import re
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy
import pytest
import torch
from cases import assert_correct, make_case, recorded_operators, same_bits, stored_keys
from conftest import HAS_GPU

import mixed_mla
from mixed_mla import TorchRow, allocate_cache, append, dequantize, merge_states
from mixed_mla.api import cache, quantize
from mixed_mla.device import CPU
from mixed_mla.formats.registry import KV_FORMATS

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
QUANTIZERS = {
    "fp8": lambda x: mixed_mla.quantize_fp8(x, FN),
    "fp8-fixed-scale": lambda x: mixed_mla.quantize_fp8(x, FN, scale=0.0123),
    "fnuz": lambda x: mixed_mla.quantize_fp8(x, FNUZ, scale=x.new_ones(1)),
    "fp8_ds_mla": lambda x: (mixed_mla.quantize_fp8_ds_mla(x), None),
    "mxfp4": mixed_mla.quantize_mxfp4,
}


@contextlib.contextmanager
def using(runner):
    """Whatever the device, "torch" or the "kernels" do the work."""
    if runner == "kernels":
        pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantize, "_runs_kernels", lambda device: runner == "kernels")
        if runner == "kernels":
            patch.setattr(cache, "append_in_torch", None)
        yield


@pytest.fixture(params=["torch", "kernels"])
def runner(request):
    with using(request.param):
        yield request.param


def hard_values(dtype, device, columns=576):
    """Every 16-bit pattern, in order and shuffled; normal values; and for float32, those one bit from each tie."""
    generator = torch.Generator().manual_seed(0)
    patterns = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16 if dtype is torch.float32 else dtype).to(dtype)
    near_one = patterns[(patterns.abs() > 2**-12) & (patterns.abs() < 2**10)]
    values = [patterns, near_one[torch.randperm(len(near_one), generator=generator)], torch.zeros(999)]
    values += [torch.randn(5000, generator=generator)]
    if dtype is torch.float32:
        values += [(near_one.view(torch.int32) + step).view(dtype) for step in (-1, 1)]
    flat = torch.cat([part.to(dtype) for part in values])
    return flat[: len(flat) // columns * columns].view(-1, 1, columns).to(device)


def assert_same_floats(first, second):
    """Bit for bit, but for the payload of a NaN."""
    assert torch.equal(first.isnan(), second.isnan())
    assert same_bits(first.masked_fill(first.isnan(), 0), second.masked_fill(second.isnan(), 0))


def assert_same_cache(first, second):
    (rows, scale), (other_rows, other_scale) = first, second
    assert (rows.dtype, rows.shape) == (other_rows.dtype, other_rows.shape)
    if rows.shape[-1] == 656:
        assert_same_floats(*(each[..., 528:].view(torch.bfloat16) for each in (rows, other_rows)))
        rows, other_rows = rows[..., :528], other_rows[..., :528]
    differ = (rows.view(torch.uint8) != other_rows.view(torch.uint8)).nonzero()
    assert len(differ) == 0, f"{len(differ)} bytes differ, the first at {differ[0].tolist()}"
    assert scale is None or same_bits(scale, other_scale)


def check_against_torch(name, x, kernels=None):
    with using("torch"):
        expected = QUANTIZERS[name](x)
        expected_values = dequantize(*expected, x.dtype)
    with kernels or using("kernels"), pytest.MonkeyPatch.context() as patch:
        for function in ("peak_in_torch", "quantize_in_torch", "dequantize_in_torch"):
            patch.setattr(quantize, function, None)
        result, values = QUANTIZERS[name](x), dequantize(*expected, x.dtype)
    assert_same_cache(result, expected)
    assert_same_floats(values, expected_values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_kernels_quantise_and_dequantise_as_torch_does(name, dtype, device):
    check_against_torch(name, hard_values(dtype, device))


@pytest.mark.parametrize("name, columns", [("fp8", 512), ("fp8", 288), ("mxfp4", 320), ("mxfp4", 288)])
def test_other_widths(name, columns, device):
    check_against_torch(name, torch.randn(11, 1, columns + 32, device=device).bfloat16()[..., :columns])


@pytest.mark.compiled
@pytest.mark.skipif(HAS_GPU, reason="the GPU's own code is tested instead")
@pytest.mark.parametrize("name", ["fp8", "fp8_ds_mla", "mxfp4"])
def test_as_gfx950_machine_code(name):
    from mixed_mla_cli.emulator import emulating

    check_against_torch(name, hard_values(torch.bfloat16, "cpu"), emulating("gfx950"))


@contextlib.contextmanager
def compiling_for(capability):
    """The kernels that calls on CPU tensors would launch on that NVIDIA GPU, compiled and not run."""
    import triton

    from mixed_mla.kernels.cache import launch

    compiled, run = [], triton.JITFunction.run
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    answers = {"get_current_device": f"sm{capability}", "get_current_stream": 0, "get_current_target": target}
    driver = mock.Mock(**{f"{name}.return_value": answer for name, answer in answers.items()})
    with using("kernels"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(launch, "describe_device", lambda _: CPU._replace(arch=f"sm{capability}"))
        patch.setattr(triton.JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k | {"warmup": True})))
        yield compiled


@pytest.mark.compiled
@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_append_compiles_once_for_sm90_and_moves_16_bytes_at_a_time(kv_format):
    with compiling_for(90) as compiled:
        for tokens, pages, first in ((1, 1, 0), (16, 16, 1), (37, 5, 3)):
            kv, scale = allocate_cache(pages, 64, kv_format)
            x = random_tokens(tokens, "cpu")
            append(*(x.split(512, 1) if first else (x, None)), kv, torch.arange(first + tokens)[first:], kv_scale=scale)
    assert len(compiled) == 3 and len({kernel.hash for kernel in compiled}) == 1
    ptx = compiled[0].asm["ptx"]
    assert len(re.findall(r"ld\.global\.v4\.b32", ptx)) == 4 and "st.global.v4.b32" in ptx
    assert ("cvt.rn.satfinite.e4m3x2.f32" in ptx) == kv_format.startswith("fp8")


def test_every_stored_byte_is_read_as_torch_reads_it(device):
    codes = torch.arange(16 * 288, device=device).to(torch.uint8).view(16, 288)
    scales = torch.arange(16 * 18, device=device).to(torch.uint8).view(16, 18)
    for stored in ((codes.view(FN), 0.3), (codes.view(FNUZ), 0.3), (codes, scales)):
        with using("torch"):
            expected = dequantize(*stored, torch.float32)
        with using("kernels"):
            assert_same_floats(dequantize(*stored, torch.float32), expected)


def random_tokens(count, device, seed=0):
    return torch.randn(count, 576, device=device, generator=torch.Generator(device).manual_seed(seed)).bfloat16()


def quantized(x, kv_format, scale):
    if kv_format == "fp8":
        return mixed_mla.quantize_fp8(x, scale=scale)
    return (x, None) if kv_format == "bf16" else QUANTIZERS[kv_format](x)


@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_append_stores_the_quantisers_bytes_and_touches_nothing_else(kv_format, runner, device):
    kv, scale = allocate_cache(4, 5, kv_format, device, scale=0.004 if kv_format == "fp8" else None)
    expected = torch.zeros(20, 576, dtype=torch.bfloat16, device=device)
    for seed, slots in enumerate(([7, -1, 19, 0, 20, 4, 5, -7, 2**32 + 1], [1, 7, -1, -1, 10, 11, 12, 13, 14])):
        x, version = random_tokens(9, device, seed), kv._version
        append(x[:, :512], x[:, None, 512:], kv, torch.tensor(slots, device=device), kv_scale=scale)
        assert kv._version > version
        for token, slot in zip(x, slots, strict=True):
            if 0 <= slot < 20:
                expected[slot] = token
    rows, scales = quantized(expected.view(4, 5, 1, 576), kv_format, scale)
    rows.view(torch.uint8)[~expected.view(4, 5, 576).any(-1)] = 0
    assert_same_cache((kv, scale), (rows, scales))
    if kv_format == "fp8":
        assert dequantize(kv, scale, torch.float32).max() == torch.finfo(kv.dtype).max * scale


@pytest.mark.parametrize(
    "form",
    [
        {"kv_pair": True, "page_padding": 32, "kv_dtype": torch.uint8, "float_scales": True},
        {"kv_format": "bf16", "kv_dtype": torch.float16, "kv_pair": True, "widths": (256, 32)},
        {"kv_format": "fp8_ds_mla", "kv_dtype": FN, "page_padding": 48},
        {"kv_format": "mxfp4", "widths": (512, 0)},
    ],
    ids=["fp8-pair", "fp16-pair", "padded-656", "mxfp4-no-rope"],
)
def test_append_takes_the_caches_that_decode_takes(form, runner, device):
    case = make_case([6, 3], page_size=4, device=device, **form)
    kv, slots = case.arguments["kv_pages"], torch.tensor([case.slots(0)[3:], case.slots(1)], device=device).int()
    for seed in range(2):  # rows that are not aligned, and slots that are not contiguous, are copied each time
        x = random_tokens(7, device, seed).flatten()[1:][: 6 * case.widths.columns].view(2, 3, -1).clamp_(-2, 2)
        append(x, None, kv, slots.T.contiguous().T, kv_scale=case.kv_scale)
        error = (stored_keys(case, slots.flatten().tolist()) - x.flatten(0, 1)).norm() / x.float().norm()
        assert error < (0.15 if case.kv_format == "mxfp4" else 0.04)


def test_a_warm_append_skips_its_checks_but_not_that_of_sliced_scales(device, monkeypatch):
    kv, scales = allocate_cache(4, 4, "mxfp4", device)
    x, slots = random_tokens(2, device), torch.tensor([0, 5], device=device)
    with using("kernels"):
        append(x, None, kv[:3], slots, kv_scale=scales)
        monkeypatch.setattr(cache, "_append_cold", None)
        append(-x, None, kv[:3], slots, kv_scale=scales)
        assert (dequantize(kv, scales).view(16, 576)[slots] + x).norm() < 0.15 * x.norm()
        with pytest.raises(ValueError, match="^kv_scale must be sliced as the cache is"):
            append(x, None, kv[1:], slots, kv_scale=scales)


def test_a_scale_that_is_a_number_may_change_between_appends(runner, device):
    (kv, _), x = allocate_cache(1, 1, "fp8", device), random_tokens(1, device)
    for scale in (0.01, 0.02):
        append(x, None, kv, torch.tensor([0], device=device), kv_scale=scale)
        assert same_bits(kv[0, 0], mixed_mla.quantize_fp8(x, scale=scale)[0])


def test_bad_arguments_are_named():
    kv, scale = allocate_cache(numpy.int64(2), 4, "fp8")
    x, slots = random_tokens(3, "cpu"), torch.arange(3)
    good = {"latent": x[:, :512], "rope": x[:, 512:], "kv_pages": kv, "slots": slots, "kv_scale": scale}
    for name, bad in [
        *(("latent", bad) for bad in (x[:, :512].double(), x[:, :500], x[0, :512], None)),
        *(("rope", bad) for bad in (x[:2, 512:], x[:, 512:].float())),
        *(("slots", bad) for bad in (slots[:2], slots.float(), [0, 1, 2])),
        *(("kv_scale", bad) for bad in (None, 0.0, -1.0, math.nan)),
        ("kv_pages", kv[..., :512]),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            append(**{**good, name: bad})
    assert not kv.view(torch.uint8).any()
    good = {"pages": 2, "page_size": 4, "kv_format": "fp8_ds_mla"}
    bads = {"pages": 2**30, "page_size": 0, "kv_format": "fp4", "widths": (256, 64), "dtype": FNUZ, "scale": 2.0}
    for name, bad in bads.items():
        with pytest.raises(ValueError, match=f"^{name} "):
            allocate_cache(**{**good, name: bad})


def test_a_warm_append_runs_no_torch_operator_and_a_graph_replays_it_with_new_slots(device):
    kv, scales = allocate_cache(8, 16, "mxfp4", device)
    x, slots = random_tokens(9, device), torch.full((9,), -1, device=device)
    step = functools.partial(append, x[:, :512], x[:, None, 512:], kv, slots, kv_scale=scales)
    with using("kernels"):
        step()
        with recorded_operators() as operators:
            step()
        assert operators <= {"view", "detach"} or device == "cpu"  # the interpreter copies its arguments
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            step = graph.replay
        slots.copy_(torch.arange(100, 109))
        step()
    assert same_bits(dequantize(kv, scales).view(-1, 576)[100:109], dequantize(*mixed_mla.quantize_mxfp4(x)))


def parts_of(case, cuts):
    """Attention over the tokens between each two cuts of every sequence."""
    indices = case.index[0]
    return [case.with_index(indices[:, a:b], None).call(return_lse=True, row=TorchRow()) for a, b in pairwise(cuts)]


@pytest.mark.parametrize("cuts", [(0, 30), (0, 9, 30), (0, 0, 9, 30), range(0, 31, 3)], ids=lambda cuts: len(cuts) - 1)
def test_merged_parts_are_attention_over_all_keys(cuts, runner, device):
    case = make_case([27, 0, 1], heads=3, layout="topk", q_dtype=torch.float16, device=device)
    outs, lses = zip(*parts_of(case, cuts), strict=True)
    for out, lse in zip(outs, lses, strict=True):
        out[lse.isinf()] = math.nan
    lses[0].masked_fill_(lses[0].isinf(), math.inf)  # as FlashMLA marks no keys
    assert_correct(case, *merge_states(outs, lses))
    assert_correct(case, *merge_states(torch.stack(outs, 1).transpose(0, 1), torch.stack(lses)))


def test_a_sink_is_a_part_and_nan_stays_in_its_row(runner, device):
    case = make_case([27, 5], heads=3, sinks=True, device=device)
    out, lse = replace(case, sinks=None).call(return_lse=True, row=TorchRow())
    assert_correct(case, merge_states([out, torch.zeros_like(out)], [lse, case.sinks.expand_as(lse)])[0])
    lse[1, 2] = math.nan
    merged = merge_states([out[..., :300]] * 2, [lse, lse + 1000])
    assert [result.isnan().view(2, 3, -1).all(-1).nonzero().tolist() for result in merged] == [[[1, 2]]] * 2
    assert same_bits(merged[0][0], out[0, :, :300])


def test_bad_states_are_named():
    out, lse = torch.zeros(2, 3, 512), torch.zeros(2, 3)
    for message, outs, lses in [
        ("^outs and lses", [out, out], [lse]),
        ("^outs and lses", [], []),
        (r"^outs .*\(2, 3, 512\).*torch.float16", [out, out.half()], [lse, lse]),
        (r"^lses .*\(2, 3\).*\(3, 2\)", [out], [lse.T]),
        ("^lses .*torch.float64", out, lse.double()),
        ("^lses .*NoneType", [out], None),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            merge_states(outs, lses)
