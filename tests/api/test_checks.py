"""Bad input gets an error that names it, and harms no later call."""

from dataclasses import replace

import pytest
import torch
from cases import assert_correct, make_case

import mixed_mla
import submission
from mixed_mla import AiterSplitRow, HopperRow, TorchRow, TritonRow


def repeated(tensor, count):
    return tensor[:1].expand(count, *tensor.shape[1:])


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


# (argument, how to spoil it, what the error must also say)
SHARED = [
    ("q", lambda q: q.float(), "torch.float32"),
    ("q", lambda q: q[..., :512], "512"),
    ("q", lambda q: q[0], "576"),
    ("q", lambda q: q.tolist(), "list"),
    ("q", lambda q: q.to("meta"), "meta"),
    ("q", lambda q: q[..., :0, :], "1 to 128 heads"),
    ("q", lambda q: q[..., :1, :].expand(*q.shape[:-2], 129, 576), "1 to 128 heads"),
    ("q", lambda q: repeated(q, 2**27), "queries x heads"),
    ("cache", lambda kv: kv.float(), "torch.float32"),
    ("cache", lambda kv: None, "None"),
    ("cache", lambda kv: kv.to("meta"), "like q"),
    ("cache", lambda kv: kv[..., :512], "576"),
    ("cache", lambda kv: kv.squeeze(-2), "1, 576"),
    ("cache", lambda kv: kv.expand(*kv.shape[:-2], 2, 576), "1, 576"),
    ("cache", lambda kv: repeated(kv, 2**31), "at most"),
    ("cache", shifted, "16-byte aligned"),
    ("cache", lambda kv: kv.new_empty((*kv.shape[:-1], 1152))[..., ::2], "never copied"),
    ("cache", lambda kv: kv.new_empty((*kv.shape[:-1], 580))[..., :576], "never copied"),
    ("kv_scale", lambda scale: None, "None"),
    ("kv_scale", lambda scale: 0.5, "float"),
    ("kv_scale", lambda scale: scale.double(), "torch.float64"),
    ("kv_scale", lambda scale: scale.repeat(2), r"\(2,\)"),
    ("kv_scale", lambda scale: scale.to("meta"), "meta"),
    ("sm_scale", lambda _: float("nan"), "nan"),
    ("sm_scale", lambda _: torch.tensor(1.0), "Tensor"),
    ("out", lambda out: out.float(), "torch.float32"),
    ("out", lambda out: out[:1], "512"),
    ("out", lambda out: out.mT.contiguous().mT, "strides"),
    ("out", shifted, "16-byte aligned"),
    ("row", lambda _: "triton", "TritonRow"),
    ("row", lambda _: TritonRow(programs=8, tile=48), "tile"),
    ("row", lambda _: TorchRow(kv_format="bf16"), "kv_format"),
    ("row", lambda _: HopperRow(programs=8), "cannot run"),
    ("row", lambda _: AiterSplitRow(splits=4), "gfx950"),
]
RAGGED = [
    ("qo_indptr", lambda x: x.long(), "torch.int64"),
    ("qo_indptr", lambda x: x[:0], r"batch \+ 1"),
    ("qo_indptr", lambda x: x.to("meta"), "meta"),
    ("kv_indptr", lambda x: x[:2], r"\(3,\).*\(2,\)"),
    ("kv_indptr", lambda x: x.repeat(2)[::2], "strides"),
    ("max_q_len", lambda _: -1, "-1"),
]
PAGED = [
    ("q", lambda q: repeated(q, 2**20 + 1), "sequences"),
    ("block_table", lambda x: x.long(), "torch.int64"),
    ("block_table", lambda x: x[:1], r"\(2, pages\)"),
    ("block_table", lambda x: x[:, ::2], "dense rows"),
    ("kv_lens", lambda x: x.tolist(), "list"),
    ("kv_lens", lambda x: x[:1], r"\(2,\)"),
]


@pytest.mark.parametrize(
    "paged, name, spoil, detail",
    [(False, *entry) for entry in SHARED + RAGGED] + [(True, *entry) for entry in SHARED + PAGED],
)
def test_a_bad_argument_is_named(paged, name, spoil, detail):
    case = make_case([9, 4], page_size=4 if paged else None)
    decode = mixed_mla.decode_paged if paged else mixed_mla.decode
    names = ("kv_pages", "block_table", "kv_lens") if paged else ("kv", "qo_indptr", "kv_indptr")
    good = dict(zip(("q", *names, "kv_scale"), case.inputs, strict=True), out=case.call())
    name = names[0] if name == "cache" else name
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b.*{detail}"):
        decode(**{**good, name: spoil(good.get(name))})
    assert_correct(case, decode(**good))


def test_too_many_ragged_sequences():
    with pytest.raises(ValueError, match="^qo_indptr must describe at most 1048576"):
        make_case([4]).with_index(*torch.zeros(2, 2**20 + 2)).call()


def test_a_scale_must_suit_its_format():
    case = make_case([9, 4], kv_format="mxfp4")
    scale = case.kv_scale.view(torch.uint8)
    for bad in (None, scale[:5], scale[:, :17], scale.float(), scale.flatten(), scale.T.contiguous().T):
        with pytest.raises((TypeError, ValueError), match=r"^kv_scale must be .* at least \(19, 18\)"):
            replace(case, kv_scale=bad).call()
    with pytest.raises(ValueError, match="^kv_scale must be None"):
        make_case([4], kv_format="bf16").call(kv_scale=torch.ones(1))


def test_bad_competition_data_is_named():
    case = make_case([9, 4])
    q, kv_data, qo_indptr, kv_indptr, config = case.competition_data()
    bad = [({}, config, "kv_data must be a dict with the key 'fp8'"), (kv_data, None, "config must be a dict")]
    bad += [({"fp8": case.kv}, config, "a pair"), ({"fp8": (case.kv.bfloat16(), None)}, config, "the fp8 format")]
    for key in config:
        bad.append((kv_data, {name: config[name] for name in config if name != key}, f"the key '{key}'"))
        bad.append((kv_data, {**config, key: "7"}, key))
    for caches, settings, message in bad:
        with pytest.raises((TypeError, ValueError), match=message):
            submission.custom_kernel((q, caches, qo_indptr, kv_indptr, settings))
    with pytest.raises(TypeError, match="got 2 items"):
        submission.custom_kernel((q, kv_data))
    assert_correct(case, submission.custom_kernel(case.competition_data()))
