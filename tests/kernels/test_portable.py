"""The portable loop on each of its paths, and the CDNA 4 loop on the same inputs.

gfx950's machine code runs in the emulator. sm80's arithmetic runs on any NVIDIA GPU, which is told that it has no FP8.
"""

import contextlib
import dataclasses
from typing import NamedTuple

import pytest
import torch
from cases import assert_correct, exact, make_case, poison, stored_keys
from conftest import HAS_GPU

from mixed_mla import CDNA4Row, TritonRow
from mixed_mla.backends import triton_backend
from mixed_mla.device import KNOWN_DEVICES, describe_device
from mixed_mla.formats.registry import CACHE_FORMATS
from mixed_mla.heuristics.portable import portable_row_for
from mixed_mla.kernels.portable import variant
from mixed_mla.problem import Shape
from mixed_mla.runtime.meta import meta_problem
from mixed_mla_cli.emulator import emulating


class Path(NamedTuple):
    """Each is one kernel variant whatever the test."""

    kv_format: str
    kv_dtype: torch.dtype | None = None
    page_size: int | None = None
    chip: str = ""
    math: str = "16-bit"
    is_cdna4: bool = False

    @property
    def is_interpreted(self):
        return not HAS_GPU and self.chip != "gfx950"

    def case(self, kv_lens, **options):
        options = {"q_gain": 1.0, "device": "cuda" if HAS_GPU and self.chip != "gfx950" else "cpu", **options}
        return make_case(kv_lens, kv_format=self.kv_format, kv_dtype=self.kv_dtype, page_size=self.page_size, **options)

    def run(self, case, programs=3):
        device_info = KNOWN_DEVICES.get(self.chip) or describe_device(case.q.device)
        row = portable_row_for(meta_problem(Shape(1, 1), self.kv_format, device_info))
        row = dataclasses.replace(row, programs=programs, merge="last", math=self.math)
        if self.is_cdna4:
            row = CDNA4Row(kv_format=self.kv_format, programs=programs)
        with emulating("gfx950") if self.chip == "gfx950" else contextlib.nullcontext() as gpu:
            results = case.run(row)
        assert not gpu or list(map(str, gpu.hazards)) == []
        return results

    def check(self, case, programs=3):
        assert_correct(case, *self.run(case, programs), bound=0.05 if self.math == "fp8" else 0.005)


FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
nvidia = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")]
emulated = [pytest.mark.compiled, pytest.mark.skipif(HAS_GPU, reason="the GPU at hand would add nothing")]
PATHS = [
    pytest.param(Path("fp8", FN, page_size=64), id="e4m3fn"),
    pytest.param(Path("fp8", FNUZ), id="e4m3fnuz"),
    pytest.param(Path("bf16"), id="bf16"),
    pytest.param(Path("bf16", torch.float16, page_size=1), id="fp16", marks=pytest.mark.interpreter),
    pytest.param(Path("mxfp4", page_size=5), id="mxfp4"),
    pytest.param(Path("fp8_ds_mla", page_size=64), id="fp8_ds_mla"),
    pytest.param(Path("fp8", FN, chip="sm80"), id="e4m3fn-as-sm80", marks=nvidia),
    pytest.param(Path("fp8", FN, chip="gfx950"), id="e4m3fn-gfx950", marks=emulated),
    pytest.param(Path("fp8", FN, chip="gfx950", math="fp8"), id="fp8-math-gfx950", marks=emulated),
    pytest.param(Path("mxfp4", chip="gfx950"), id="mxfp4-gfx950", marks=emulated),
    pytest.param(Path("fp8_ds_mla", page_size=64, chip="gfx950"), id="fp8_ds_mla-gfx950", marks=emulated),
    pytest.param(Path("fp8", FN, chip="gfx950", is_cdna4=True), id="e4m3fn-cdna4", marks=emulated),
    pytest.param(Path("mxfp4", page_size=5, chip="gfx950", is_cdna4=True), id="mxfp4-cdna4", marks=emulated),
]


def paths_where(condition):
    return pytest.mark.parametrize("path", [path for path in PATHS if condition(path.values[0])], indirect=True)


@pytest.fixture(params=PATHS)
def path(request, monkeypatch, device):  # `device` puts its tests in the GPU suite
    if request.param.chip == "sm80":
        monkeypatch.setattr(variant, "_has_fp8", lambda *_: False)
        triton_backend._loaded_kernel.cache_clear()
        request.addfinalizer(triton_backend._loaded_kernel.cache_clear)
    return request.param


def test_split_ragged_and_causal(path):
    """Long enough, when compiled, to go round the pipeline's buffers several times."""
    path.check(path.case([193 if path.is_interpreted else 1500, 0, 1, 65], q_lens=2, heads=7))


@pytest.mark.parametrize("gain", [1e-30, 1e30])
@paths_where(lambda path: "fp8" in path.kv_format or path.kv_dtype)
def test_q_far_outside_the_range_of_its_operand_type(path, gain):
    case = path.case([40], q_gain=gain)
    case.sm_scale /= gain
    path.check(case, programs=1)


@pytest.mark.parametrize("path", [*PATHS, pytest.param(Path("fp8", FN, math="fp8"), id="fp8-math")], indirect=True)
def test_an_infinite_q_spoils_its_row_alone(path):
    case = path.case([40])
    case.q[..., 2, 30] = float("inf")
    assert path.run(case, programs=1)[0].isnan().all(-1).flatten().tolist() == [head == 2 for head in range(16)]


@paths_where(lambda path: path.math == "16-bit")
def test_scores_too_large_to_subtract_inexactly(path):
    """Had the compiler fused scaling with subtracting row_max, the rounding error alone would overflow p."""
    path.check(path.case([128], q_gain=1e12), programs=1)


@pytest.mark.parametrize("columns", [slice(300, 301), slice(574, 575)], ids=["latent", "rope"])
def test_a_live_nan_spoils_its_sequence_alone(path, columns):
    case = path.case([20, 9])
    poison(case, case.slots(0)[7:8], columns)
    assert exact(case)[0][0].isnan().all()
    path.check(case, programs=1)


@paths_where(lambda path: path.page_size)
def test_an_out_of_bounds_page_spoils_its_sequence_alone(path):
    case = path.case([130, 20, 20])
    case.index[0][0, 129 // path.page_size] = -1
    case.index[0][2, 0] = len(case.kv)
    assert exact(case)[0].isnan().flatten(1).all(1).tolist() == [True, False, True]
    path.check(case)


@paths_where(lambda path: path.kv_format == "fp8")
def test_every_fp8_code_is_read_exactly(path):
    """Each code sits in both bytes of a word. A lone token is its own output, and its score is the LSE."""
    case = path.case([1])
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[~codes.view(path.kv_dtype).float().isnan()]
    case.kv.view(torch.uint8).view(-1, 576)[case.slots(0)] = (
        codes.repeat_interleave(2).repeat(2)[:576].to(case.q.device)
    )
    case.kv_scale.fill_(1.0)
    case.q.copy_(case.q.sign())  # exact even in FP8
    out, lse = path.run(case, programs=1)
    expected, expected_lse = exact(case)
    # The CDNA 4 loop's p is not 1 here, and rounds. A wrong code is off by at least 1 / 16.
    torch.testing.assert_close(out.double(), expected, atol=0, rtol=2**-7 * path.is_cdna4)
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.05, rtol=1e-3)


@paths_where(lambda path: path.kv_format == "mxfp4")
def test_every_mxfp4_scale_is_read_exactly(path):
    case = path.case([1] * 16, q_gain=0.0)
    slots = [case.slots(sequence)[0] for sequence in range(16)]
    scales = torch.arange(256, device=case.q.device).clamp(1, 254).view(16, 16)
    case.kv_scale.view(torch.uint8)[slots, :16] = scales.to(torch.uint8)
    case.kv.view(torch.uint8).view(-1, 288)[slots[-1], 13 * 16 : 256] &= 0xBB  # up to 1.5, which float32 still holds
    out, _ = path.run(case)
    expected = stored_keys(case, slots)[:, None, :512].expand(16, 16, 512)
    subnormal = 2.0**-126 * path.is_interpreted  # the interpreter garbles these when it casts the output
    torch.testing.assert_close(out.double().view_as(expected), expected, rtol=0, atol=subnormal)


@paths_where(lambda path: path.kv_format == "mxfp4")
def test_mxfp4_blocks_of_very_different_scales_all_count(path):
    """Each block is scaled up by a power of two, and Q's columns down by the same, so the weights stay as they were."""
    case = path.case([100])
    expected, expected_lse = exact(case)
    exponents = torch.linspace(-100, 100, 18, device=case.q.device).round().roll(5)
    scales = case.kv_scale.view(torch.uint8)
    scales[case.slots(0), :18] = (scales[case.slots(0), :18] + exponents).to(torch.uint8)
    gains = exponents.double().exp2().repeat_interleave(32)
    case.q.copy_(case.q / gains)
    out, lse = path.run(case, programs=2)
    assert (out / gains[:512] - expected).norm() <= 0.005 * expected.norm()
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.01, rtol=0)


@paths_where(lambda path: path.kv_format == "fp8_ds_mla")
@pytest.mark.parametrize("gain", [1e-20, 1.0, 1e20])
def test_fp8_ds_mla_scales_of_any_size_and_sign_on_padded_pages(path, gain):
    """One token has values a billion times the others', which its score just makes up for."""
    case = path.case([100, 70], page_padding=48, kv_gain=gain, rope_gain=1 / gain)
    case.q[..., :512] = 0
    page, place = divmod(case.slots(0)[3], 64)
    case.kv[page, place, 0, 512:528].view(torch.float32).mul_(case.q.new_tensor([1e9, -3e8, 0, 7e8]))
    case.q[..., 575] = 8
    case.kv[page, place, 0, 528:].view(torch.bfloat16)[63] = -72
    path.check(case)


@paths_where(lambda path: path.kv_format == "fp8_ds_mla")
def test_fp8_ds_mla_keeps_large_rope_values(path):
    case = path.case([150], rope_gain=100.0)
    case.q[..., 512:] /= 30
    path.check(case)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("kv_format", "widths"), [(name, widths) for name, each in CACHE_FORMATS.items() for widths in each.widths[1:]]
)
def test_other_widths(kv_format, widths):
    case = Path(kv_format).case([70, 9], widths=widths, heads=3)
    assert_correct(case, *case.run(TritonRow(kv_format=kv_format, programs=2)))


@pytest.mark.skipif(bool(torch.version.hip), reason="an MI300 multiplies e4m3fnuz")
def test_fp8_math_is_refused_without_hardware_for_the_cache(device):
    with pytest.raises(ValueError, match='math="fp8" needs hardware that multiplies e4m3fnuz'):
        make_case([5], kv_dtype=FNUZ, device=device).run(TritonRow(programs=1, math="fp8"))
