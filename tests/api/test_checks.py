"""Bad input gets an error that names it, and harms no later call."""

from dataclasses import replace

import pytest
import torch
from cases import LAYOUTS, assert_correct, make_case

import submission
from mixed_mla import AiterSplitRow, HopperRow, TorchRow, TritonRow


def repeated(tensor, count):
    return tensor[:1].expand(count, *tensor.shape[1:])


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


# (argument, how to spoil it, what the error must also say)
SHARED = [
    ("q", lambda q: q.float(), "torch.float32"),
    ("q", lambda q: q[..., :500], "512 . 64.*got 500"),
    ("q", lambda q: q.flatten(0, -2), "576"),
    ("q", lambda q: q.tolist(), "list"),
    ("q", lambda q: q.to("meta"), "meta"),
    ("q", lambda q: q.to_sparse(), "no strided storage"),
    ("q", lambda q: q[..., :0, :], "1 to 256 heads"),
    ("q", lambda q: q[..., :1, :].expand(*q.shape[:-2], 257, 576), "1 to 256 heads"),
    ("q", lambda q: repeated(q, 2**27), "queries x heads"),
    ("q", lambda q: (q[..., :512], q[..., 512:].half()), "torch.float16"),
    ("q", lambda q: (q[..., :512], q[..., :1, 512:]), "like q.0."),
    ("q", lambda q: (q[..., 512:], q[..., :512]), "got 64 . 512"),
    ("cache", lambda kv: kv.float(), "torch.float32"),
    ("cache", lambda kv: None, "None"),
    ("cache", lambda kv: kv.to("meta"), "like the other"),
    ("cache", lambda kv: kv[..., :512], "576"),
    ("cache", lambda kv: kv.expand(*kv.shape[:-2], 2, 576), "one KV head"),
    ("cache", lambda kv: repeated(kv, 2**31), "at most"),
    ("cache", shifted, "16-byte aligned"),
    ("cache", lambda kv: kv.new_empty((*kv.shape[:-1], 1152))[..., ::2], "never copied"),
    ("cache", lambda kv: kv.new_empty((*kv.shape[:-1], 580))[..., :576], "never copied"),
    ("cache", lambda kv: (kv, kv[..., 512:]), "512 wide"),
    ("cache", lambda kv: (kv[..., :512], kv[1:, ..., 512:]), "64"),
    ("cache", lambda kv: (kv[..., :512], shifted(kv[..., 512:])), "16-byte aligned"),
    ("kv_scale", lambda scale: None, "None"),
    ("kv_scale", lambda scale: "0.5", "str"),
    ("kv_scale", lambda scale: float("inf"), "inf"),
    ("kv_scale", lambda scale: scale.int(), "torch.int32"),
    ("kv_scale", lambda scale: scale.repeat(2), r"\(2,\)"),
    ("kv_scale", lambda scale: scale.to("meta"), "meta"),
    ("sm_scale", lambda _: None, "qk_nope_head_dim.*0.1352"),
    ("sm_scale", lambda _: float("nan"), "nan"),
    ("sm_scale", lambda _: torch.ones(2), r"\(2,\)"),
    ("q_scale", lambda _: 0.5, "not quantised"),
    ("q_scale", lambda _: torch.ones(1), "not quantised"),
    ("sinks", lambda _: torch.ones(15), r"\(16,\)"),
    ("math", lambda _: "fp4", "fp4"),
    ("v_head_dim", lambda _: 576, "512.*576"),
    ("return_lse", lambda _: torch.tensor(True), "Tensor"),
    ("out", lambda out: out.float(), "torch.float32"),
    ("out", lambda out: out.half(), "torch.float16"),
    ("out", lambda out: out[:1], "512"),
    ("out", lambda out: out.mT.contiguous().mT, "strides"),
    ("out", shifted, "16-byte aligned"),
    ("row", lambda _: "triton", "TritonRow"),
    ("row", lambda _: TorchRow, "TritonRow"),
    ("row", lambda _: TritonRow(programs=8, tile=48), "tile"),
    ("row", lambda _: HopperRow(programs=8), "cannot run"),
    ("row", lambda _: AiterSplitRow(splits=4), "gfx950"),
]
OFFSETS = [
    ("q", lambda q: q[None], "since qo_indptr"),
    ("qo_indptr", lambda x: x.short(), "torch.int16"),
    ("qo_indptr", lambda x: x[:0], r"batch \+ 1"),
    ("qo_indptr", lambda x: x.to("meta"), "meta"),
    ("qo_indptr", lambda x: repeated(x, 2**20 + 2), "at most 1048577"),
    ("kv_indptr", lambda x: x[:2], r"\(3,\).*\(2,\)"),
    ("max_q_len", lambda _: -1, "-1"),
    ("max_q_len", lambda _: torch.tensor(1), "tensor"),
    ("causal", lambda _: "no", "str"),
]
BY_LAYOUT = {
    "ragged": [*OFFSETS, ("kv_lens", lambda _: torch.tensor([9, 4]), "without kv_indices")],
    "page_list": [
        *OFFSETS,
        ("kv_indices", lambda x: x[None], "entries"),
        ("kv_indices", lambda x: repeated(x, 2**31), "at most"),
        ("kv_lens", lambda _: None, "pages of 4"),
    ],
    "paged": [
        ("q", lambda q: repeated(q, 2**20 + 1), "sequences"),
        ("q", lambda q: q[:, 0].repeat(2, 1, 1), "unless qo_indptr"),
        ("cache", lambda kv: kv.transpose(1, 2), "one KV head after the tokens"),
        ("block_table", lambda x: x[:, :1].expand(2, 2**29), "at most"),
        ("block_table", lambda x: x.float(), "torch.float32"),
        ("block_table", lambda x: x[:1], r"\(2, pages\)"),
        ("kv_lens", lambda x: x.tolist(), "list"),
        ("kv_lens", lambda x: x[:1], r"\(2,\)"),
    ],
    "topk": [
        ("indices", lambda x: x[:1], r"\(2, k\)"),
        ("indices", lambda x: x[:, None].repeat(1, 2, 1), r"\(2, k\)"),
        ("topk_lens", lambda _: torch.tensor([1, 2, 3]), r"\(2,\)"),
    ],
}


@pytest.mark.parametrize(
    "layout, name, spoil, detail", [(layout, *entry) for layout in LAYOUTS for entry in SHARED + BY_LAYOUT[layout]]
)
def test_a_bad_argument_is_named(layout, name, spoil, detail):
    case = make_case([9, 4], layout=layout, page_size=4)
    good = {**case.arguments, "out": case.call()}
    case.function(**good)  # so that a warm call would be found, were the argument missing from its key
    name = list(good)[1] if name == "cache" else name
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b.*{detail}"):
        case.function(**{**good, name: spoil(good.get(name))})
    assert_correct(case, case.function(**good))


def test_tokens_2_gib_apart_are_refused():
    case = make_case([1], margin=0)
    far = torch.empty_strided((2, 576), (2**31, 1), dtype=torch.uint8)  # never touched, so never resident
    with pytest.raises(ValueError, match="^kv must be .* under 2 GiB apart"):
        case.call(kv=far)


def test_a_scale_must_suit_its_format():
    case = make_case([9, 4], kv_format="mxfp4")
    scale = case.kv_scale.view(torch.uint8)
    for bad in (None, scale[:5], scale[:, :17], scale[:, :20], scale.float(), scale.flatten(), scale.T.contiguous().T):
        with pytest.raises((TypeError, ValueError), match=r"^kv_scale must be .* \(19, 18\), or padded"):
            replace(case, kv_scale=bad).call()
    with pytest.raises(ValueError, match="^kv_scale .* one for each 16 is another FP4 format"):
        case.call(kv_scale=scale.new_zeros(19, 36))
    for kv_format in ("bf16", "fp8_ds_mla"):
        for bad in (torch.ones(1), 1.0):
            with pytest.raises((TypeError, ValueError), match="^kv_scale must be None"):
                make_case([4], kv_format=kv_format).call(kv_scale=bad)
    with pytest.raises(TypeError, match="^q_scale must be given"):
        make_case([4], q_dtype=torch.float8_e4m3fn).call(q_scale=None)


def test_bad_competition_data_is_named():
    case = make_case([9, 4])
    q, kv_data, qo_indptr, kv_indptr, config = case.competition_data()
    bad = [({}, config, "kv_data must be a dict with the key 'fp8'"), (kv_data, None, "config must be a dict")]
    bad += [
        ({"fp8": case.kv}, config, "a pair"),
        ({"fp8": (case.kv.bfloat16(), case.kv_scale)}, config, "the bf16 format"),
    ]
    for key in config:
        bad.append((kv_data, {name: config[name] for name in config if name != key}, f"the key '{key}'"))
        bad.append((kv_data, {**config, key: "7"}, key))
    for caches, settings, message in bad:
        with pytest.raises((TypeError, ValueError), match=message):
            submission.custom_kernel((q, caches, qo_indptr, kv_indptr, settings))
    with pytest.raises(TypeError, match="got 2 items"):
        submission.custom_kernel((q, kv_data))
    assert_correct(case, submission.custom_kernel(case.competition_data()))
