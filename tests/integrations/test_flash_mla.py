"""FlashMLA's arguments and conventions, against float64 attention, and against FlashMLA where it is installed."""

import inspect
import math
from dataclasses import replace

import pytest
import torch
from cases import assert_correct, make_case, recorded_operators

from mixed_mla.integrations.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from mixed_mla.runtime import dispatch, launch_cache


def dense(case, **options):
    return flash_mla_with_kvcache(case.q, case.kv, *case.index, 512, *get_mla_metadata(), **options)


def sparse(case, indices=None, **options):
    options |= {"is_fp8_kvcache": True, "indices": case.index[0] if indices is None else indices}
    return flash_mla_with_kvcache(case.q, case.kv, None, None, 512, *get_mla_metadata(), **options)


def dense_case(device="cpu", kv_format="bf16", **options):
    return make_case([200, 0, 1, 70], 2, 8, kv_format, 64, device, **options)


def sparse_case(device="cpu", **options):
    return make_case([90, 0, 5], 2, 8, "fp8_ds_mla", 64, device, layout="topk", **options)


def check(case, out, lse):
    batch, q_len, heads, _ = case.q.shape
    assert lse.shape == (batch, heads, q_len)
    assert (lse[1] == math.inf).all() and not (lse == -math.inf).any()
    assert_correct(case, out, lse.masked_fill(lse == math.inf, -math.inf).transpose(1, 2))


def test_positional_arguments_are_in_flash_mlas_order():
    parameters = inspect.signature(flash_mla_with_kvcache).parameters.values()
    assert " ".join(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY) == (
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits softmax_scale causal "
        "is_fp8_kvcache indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length"
    )


def test_by_default_no_mask_and_the_scale_of_the_columns(device):
    case = dense_case(device, causal=False)
    check(case, *dense(case))


def test_causal_with_the_models_scale_and_the_older_planning_call(device):
    case = replace(dense_case(device), sm_scale=0.1352)
    plan = get_mla_metadata(case.index[1], 2 * 8, 1)
    out, lse = flash_mla_with_kvcache(case.q, case.kv, *case.index, 512, *plan, 0.1352, True)
    check(case, out, lse)
    assert (lse[2, :, 0] == math.inf).all()  # two queries on one key


def test_fp8_with_descales():
    case = dense_case(kv_format="fp8", q_dtype=torch.float8_e4m3fn)
    check(case, *dense(case, causal=True, descale_q=case.q_scale, descale_k=case.kv_scale))


def test_a_bad_page_gives_nan_and_not_the_lse_of_no_keys(device):
    case = dense_case(device)
    case.index[0][0, 1] = -1
    out, lse = dense(case, causal=True)
    assert lse[0].isnan().all()
    check(case, out, lse)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.uint8])
def test_sparse_with_sinks(device, dtype):
    case = sparse_case(device, sinks=True, page_padding=656)
    case.sinks[:2] = torch.tensor([math.inf, -math.inf])
    check(case, *sparse(replace(case, kv=case.kv.view(dtype)), attn_sink=case.sinks))


def test_any_slot_outside_the_cache_is_no_token(device):
    case = sparse_case(device)
    slots = case.kv.shape[:2].numel()
    case.kv.view(-1, 656)[-1] = case.kv.view(-1, 656)[case.slots(0)[0]]
    case.index[0][2, 0, 0] = slots - 1
    for outside in (slots, 2**31 - 1, -2, -(2**31)):
        check(case, *sparse(case, case.index[0].masked_fill(case.index[0] == -1, outside)))


@pytest.mark.parametrize("q_len", [1, 2])
def test_topk_length_is_for_a_whole_sequence(q_len):
    case = sparse_case()
    lengths = torch.tensor([40, 0, 90], dtype=torch.int32)
    case = replace(case, q=case.q[:, :q_len], index=(case.index[0][:, :q_len], lengths[:, None].repeat(1, q_len)))
    for _ in ("cold", "warm"):
        check(case, *sparse(case, topk_length=lengths))


def test_a_warm_call_runs_no_operator_that_needs_a_launch(device, monkeypatch):
    monkeypatch.setattr(launch_cache, "bind_row", lambda problem, row: lambda tensors: None)
    for call, case in ((dense, dense_case(device)), (sparse, sparse_case(device))):
        call(case)
        with recorded_operators() as names:
            call(case)
        assert names == {"new_empty", "transpose"}


@pytest.mark.interpreter
def test_the_triton_kernel_keeps_the_conventions_by_itself(monkeypatch):
    monkeypatch.setattr(dispatch, "preferred_backend", lambda *_: "triton")
    case = make_case([300, 0], 2, 8, "bf16", 64, layout="topk")
    outside = case.index[0].masked_fill(case.index[0] == -1, case.kv.shape[:2].numel())
    check(case, *sparse(case, outside))


def test_traces_without_a_graph_break():
    case = dense_case(causal=False)
    check(case, *torch.compile(lambda: dense(case), fullgraph=True, backend="aot_eager")())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, s: dense(replace(d, kv=d.kv.expand(-1, -1, 2, -1))), "k_cache must .* several KV heads"),
        (lambda d, s: dense(replace(d, q=d.q[:, 0])), r"q must be a tensor \(batch, q_len"),
        (lambda d, s: dense(replace(d, index=(d.index[0], None))), "cache_seqlens must be an int32 or int64 tensor"),
        (lambda d, s: dense(replace(d, index=(None, d.index[1]))), "block_table must be"),
        (lambda d, s: dense(d, topk_length=d.index[1]), "topk_length must be None without indices"),
        (lambda d, s: dense(d, attn_sink=torch.zeros(3)), r"attn_sink must be a float tensor \(8,\)"),
        (lambda d, s: dense(replace(d, kv=d.kv.to(torch.float8_e4m3fn))), "descale_k must be given"),
        (lambda d, s: flash_mla_with_kvcache(d.q, d.kv, *d.index, 128, None), "head_dim_v must be 512"),
        (lambda d, s: sparse(s, causal=True), "causal must be False with indices"),
        (lambda d, s: sparse(s, s.index[0][:2]), "indices must be an int32 or int64 tensor"),
        (lambda d, s: sparse(s, topk_length=torch.zeros(6, dtype=torch.int32)), r"topk_length must .* \(3,\)"),
        (lambda d, s: sparse(s, extra_k_cache=s.kv), "a second cache is not supported"),
        (lambda d, s: sparse(replace(s, q=s.q[..., :512], kv=s.kv[..., :584])), "layout for 512 columns"),
    ],
)
def test_refusals_use_flash_mlas_names(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(dense_case(), sparse_case())


@pytest.mark.gpu
def test_same_answers_as_flash_mla(device):
    theirs = pytest.importorskip("sgl_kernel.flash_mla")
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("FlashMLA's dense kernel needs Hopper")
    case = make_case([900, 0, 1, 70], 2, 64, "bf16", 64, device)
    arguments = case.q, case.kv, *case.index, 512
    expected = theirs.flash_mla_with_kvcache(*arguments, *theirs.get_mla_metadata(), causal=True)
    torch.testing.assert_close(dense(case, causal=True), tuple(expected), atol=0.03, rtol=0.02)
