"""The reference is right, and its check rejects what the official rule lets through."""

import math

import pytest
import torch

import reference
import utils
from mixed_mla import dequantize


@pytest.fixture(scope="module", params=[1024, 8192])
def data(request):
    return reference.generate_input(batchsize=2, qseqlen=1, kvseqlen=request.param, seed=4220)


def test_input_has_the_runners_layout():
    q, kv_data, qo_indptr, kv_indptr, config = reference.generate_input(batchsize=3, qseqlen=2, kvseqlen=100, seed=1)
    generator = torch.Generator(q.device).manual_seed(1)
    for tensor, shape in ((q, (6, 16, 576)), (kv_data["bf16"], (300, 1, 576))):
        assert torch.equal(tensor, torch.randn(shape, dtype=torch.bfloat16, device=q.device, generator=generator))
    assert [tuple(tensor.shape) for tensor in kv_data["fp8"]] == [(300, 1, 576), (1,)]
    assert [(tensor.dtype, tuple(tensor.shape)) for tensor in kv_data["mxfp4"]] == [
        (torch.float4_e2m1fn_x2, (300, 1, 288)),
        (torch.float8_e8m0fnu, (512, 24)),
    ]
    assert (qo_indptr.tolist(), kv_indptr.tolist()) == ([0, 2, 4, 6], [0, 100, 200, 300])
    assert qo_indptr.dtype == kv_indptr.dtype == torch.int32
    assert (config["batch_size"], config["q_seq_len"], config["kv_seq_len"]) == (3, 2, 100)
    assert config["sm_scale"] == pytest.approx(1 / 24)


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
def test_exact_attention_matches_one_query_at_a_time(kv_format, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_TOKENS", 16)  # 33 tokens leave a chunk that early queries cannot see
    q_lens, kv_lens = [3, 1, 0, 4, 2], [33, 0, 5, 2, 50]
    data = reference.generate_ragged_input(q_lens, kv_lens, heads=3)
    cache = data[1][kv_format]
    keys = dequantize(*([cache] if kv_format == "bf16" else cache), dtype=torch.float64)[:, 0]
    expected = []
    for queries, sequence in zip(data[0].double().split(q_lens), keys.split(kv_lens), strict=True):
        for index, query in enumerate(queries):
            seen = sequence[: max(len(sequence) - len(queries) + index + 1, 0)]
            expected.append((query @ seen.T / 24).softmax(-1) @ seen[:, :512])
    torch.testing.assert_close(reference.exact_attention(data, kv_format), torch.stack(expected), rtol=0, atol=1e-12)


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
def test_check_accepts_and_names_each_cache(data, kv_format):
    passed, message = reference.check_implementation(data, reference.exact_attention(data, kv_format).bfloat16())
    assert passed and f"against the {kv_format} cache" in message


def all_zeros(data):
    return torch.zeros_like(reference.ref_kernel(data))


def every_second_token(data):
    q, kv_data, qo_indptr, kv_indptr, config = data
    halved = (q, {"bf16": kv_data["bf16"][::2]}, qo_indptr, kv_indptr // 2, config)
    return reference.exact_attention(halved, "bf16").bfloat16()


def one_nan(data):
    output = reference.ref_kernel(data)
    output[1, 7, 300] = math.nan
    return output


@pytest.mark.parametrize("cheat", [all_zeros, every_second_token, one_nan])
def test_check_rejects_and_says_which_rule_failed(data, cheat):
    output = cheat(data)
    passed, message = reference.check_implementation(data, output)
    assert not passed and "error bound failed" in message
    official_rule_sees_it = cheat is all_zeros and data[4]["kv_seq_len"] == 1024
    assert ("official rule failed" in message) == official_rule_sees_it


def test_a_known_row_is_held_to_its_own_cache_and_bound(data):
    one_percent_off = (reference.exact_attention(data) * 1.01).bfloat16()
    assert reference.judge(data, one_percent_off).passed
    assert not reference.judge(data, one_percent_off, "fp8", 0.005).passed
    assert not reference.judge(data, reference.exact_attention(data, "mxfp4").bfloat16(), "fp8").passed


@pytest.mark.parametrize(
    ("spoil", "got"), [(lambda x: None, "NoneType"), (lambda x: x[:1], "(1, 16, 512)"), (torch.Tensor.float, "float32")]
)
def test_check_describes_an_output_of_the_wrong_kind(spoil, got):
    data = reference.generate_input(2, 1, 8, seed=0)
    passed, message = reference.check_implementation(data, spoil(reference.ref_kernel(data)))
    assert not passed and got in message


@pytest.mark.parametrize(("misses", "passes"), [(5, True), (6, False)])
def test_official_rule_lets_a_share_of_elements_miss(misses, passes):
    output = torch.full((100,), 1.19)
    output[:misses] = 1.21
    check = utils.make_match_reference(lambda data: torch.ones(100), rtol=0.1, atol=0.1)
    assert check(None, output)[0] == passes
