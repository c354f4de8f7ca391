"""The portable loop on each of its paths, and its rule.

AMD's and sm80's arithmetic runs here by imitation: the same source, compiled for the GPU at hand or interpreted.
"""

import dataclasses
from typing import NamedTuple

import pytest
import torch
import triton.language as tl
from cases import assert_correct, exact, make_case, poison, stored_keys
from conftest import HAS_GPU

from mixed_mla import dequantize
from mixed_mla.backends import triton_backend
from mixed_mla.device import CPU, KNOWN_DEVICES, DeviceInfo, describe_device
from mixed_mla.formats.registry import COMPETITION_FORMATS
from mixed_mla.heuristics.portable import candidate_portable_rows, portable_row
from mixed_mla.kernels.planning import plan_grid, plan_variants
from mixed_mla.problem import Shape
from mixed_mla.rows import TritonRow, check_row


class Path(NamedTuple):
    """On a GPU, each is one kernel variant whatever the test."""

    kv_format: str
    kv_dtype: torch.dtype | None = None
    page_size: int | None = None
    imitate: str = ""
    math: str = "16-bit"

    def case(self, kv_lens, **options):
        options = {"q_gain": 1.0, "device": "cuda" if HAS_GPU else "cpu", **options}
        return make_case(kv_lens, kv_format=self.kv_format, kv_dtype=self.kv_dtype, page_size=self.page_size, **options)

    def run(self, case, programs=3):
        device_info = describe_device(case.q.device)
        row = portable_row(self.kv_format, Shape(1, 1), device_info)
        if self.imitate == "gfx950":
            row = TritonRow(kv_format=self.kv_format, programs=1, math=self.math)
        return case.run(dataclasses.replace(row, programs=programs, merge="last"))

    def check(self, case, programs=3):
        assert_correct(case, *self.run(case, programs), bound=0.05 if self.math == "fp8" else 0.005)


FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
nvidia = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")]
needs_fn = pytest.mark.skipif(
    HAS_GPU and describe_device(torch.device("cuda")).arch in ("sm80", "sm86", "sm87", "gfx942"), reason="needs e4m3fn"
)
PATHS = [
    pytest.param(Path("fp8", FN, page_size=64), id="e4m3fn"),
    pytest.param(Path("fp8", FNUZ), id="e4m3fnuz"),
    pytest.param(Path("bf16"), id="bf16"),
    pytest.param(Path("bf16", torch.float16, page_size=1), id="fp16", marks=pytest.mark.interpreter),
    pytest.param(Path("mxfp4", page_size=5), id="mxfp4"),
    pytest.param(Path("fp8", FN, imitate="sm80"), id="e4m3fn-as-sm80", marks=nvidia),
    pytest.param(Path("fp8", FN, imitate="gfx950"), id="e4m3fn-as-gfx950", marks=needs_fn),
    pytest.param(Path("fp8", FN, imitate="gfx950", math="fp8"), id="fp8-math-as-gfx950", marks=needs_fn),
    pytest.param(Path("mxfp4", imitate="gfx950"), id="mxfp4-as-gfx950"),
]


def paths_where(condition):
    return pytest.mark.parametrize("path", [path for path in PATHS if condition(path.values[0])], indirect=True)


def interpreted_dot_scaled(lhs, lhs_scale, lhs_format, rhs, rhs_scale, rhs_format, acc=None, fast_math=False):
    """The interpreter has none. This takes (M, K) floats, (K / 2, N) E2M1 pairs and their (N, K / 32) scales."""
    assert (lhs_scale, lhs_format, rhs_format) == (None, "bf16", "e2m1")
    packed, scales = torch.tensor(rhs.handle.data).T, torch.tensor(rhs_scale.handle.data)
    # `dequantize` takes whole cache rows, so each block goes first in a row of its own.
    blocks = torch.nn.functional.pad(packed.reshape(-1, 16), (0, 272))
    values = dequantize(blocks, scales.reshape(-1, 1).repeat(1, 18), torch.float32)[:, :32].reshape(len(packed), -1)
    widened = tl.zeros(list(values.T.shape), tl.float32)
    widened.handle.data = values.T.numpy()
    return tl.dot(lhs, widened, acc)


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    def imitating(row, shape, inputs):
        return plan_variants(row, shape, dataclasses.replace(inputs, imitate=request.param.imitate))

    monkeypatch.setattr(triton_backend, "plan_variants", imitating)
    if not HAS_GPU:
        monkeypatch.setattr(tl, "dot_scaled", interpreted_dot_scaled)
    triton_backend._launches.cache_clear()
    yield request.param
    triton_backend._launches.cache_clear()


def test_cut_ragged_and_causal(path):
    """Long enough on a GPU to go round the pipeline's buffers several times."""
    path.check(path.case([1500 if HAS_GPU else 193, 0, 1, 65], q_lens=2, heads=7))


@pytest.mark.parametrize("gain", [1e-30, 1e30])
@paths_where(lambda path: path.kv_dtype is not None)
def test_q_far_outside_the_range_of_its_operand_type(path, gain):
    case = path.case([40], q_gain=gain)
    case.sm_scale /= gain
    path.check(case, programs=1)


@paths_where(lambda path: path.math == "16-bit")
def test_scores_too_large_to_subtract_inexactly(path):
    """Had the compiler fused scaling with subtracting the top, the rounding error alone would overflow the weight."""
    path.check(path.case([128], q_gain=1e12), programs=1)


@pytest.mark.parametrize("columns", [slice(300, 301), slice(574, 575)], ids=["latent", "rope"])
def test_a_live_nan_spoils_its_sequence_alone(path, columns):
    if path.imitate and path.kv_format == "fp8" and not HAS_GPU:
        pytest.skip("the interpreter's FP8 type has no NaN")
    case = path.case([20, 9])
    poison(case, case.slots(0)[7:8], columns)
    assert exact(case)[0][0].isnan().all()
    path.check(case, programs=1)


@paths_where(lambda path: path.page_size)
def test_a_wild_page_spoils_its_sequence_alone(path):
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
    assert torch.equal(out.double(), expected)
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
    subnormal = 0 if HAS_GPU else 2.0**-126  # the interpreter garbles these when it casts the output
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


@pytest.mark.skipif(bool(torch.version.hip), reason="an MI300 multiplies e4m3fnuz")
def test_fp8_math_is_refused_without_hardware_for_the_cache(device):
    with pytest.raises(ValueError, match='math="fp8" needs hardware that multiplies e4m3fnuz'):
        make_case([5], kv_dtype=FNUZ, device=device).run(TritonRow(programs=1, math="fp8"))


RANKED = [Shape(batch, kv_len) for batch in (4, 32, 64, 256) for kv_len in (1024, 8192)]
ODD = [Shape(0, 0), Shape(1, 1, 1, 0), Shape(1, 131072), Shape(133, 4096, 9, 3), Shape(65536, 7, 128, 8)]
MACHINES = [
    *KNOWN_DEVICES.values(),
    CPU,
    DeviceInfo("RTX 4090", "sm89", 128, 99 * 1024),
    DeviceInfo("Radeon", "gfx1100", 48, 65536),
]


@pytest.mark.parametrize("device_info", MACHINES, ids=lambda device_info: device_info.arch)
@pytest.mark.parametrize("kv_format", COMPETITION_FORMATS)
def test_the_rule_gives_few_kernels_and_valid_rows(device_info, kv_format):
    for shape in RANKED + ODD:
        rows = candidate_portable_rows(kv_format, shape, device_info)
        assert rows[0] == portable_row(kv_format, shape, device_info)
        assert rows[0].math == "16-bit"
        for row in rows:
            check_row(row)
            assert row.kv_format == kv_format
            assert row.merge != "wait" or device_info.arch == "sm90"
    rows = {shape: portable_row(kv_format, shape, device_info) for shape in RANKED}
    assert len({v for shape, row in rows.items() for v in triton_backend.variants_for(row, shape, device_info)}) <= 4


@pytest.mark.parametrize("kv_format", COMPETITION_FORMATS)
def test_mi355x_rows_fill_its_cus_with_shares_that_line_up(kv_format):
    device_info = KNOWN_DEVICES["gfx950"]
    rows = {shape[:2]: portable_row(kv_format, shape, device_info) for shape in RANKED}
    for (batch, kv_len), row in rows.items():
        assert row.programs == min(256, batch * kv_len // row.tile)
        variant = triton_backend.variants_for(row, Shape(batch, kv_len), device_info)[0]
        assert plan_grid(row.programs, variant, device_info) == (1, row.programs, 1)
    assert [key for key, row in rows.items() if row.merge == "last"] == [(64, 1024), (256, 1024)]
    assert portable_row(kv_format, Shape(60, 4096), device_info).programs == 240
    assert portable_row(kv_format, Shape(133, 4096), device_info).programs == 256
