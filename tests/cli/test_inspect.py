"""`mixed-mla inspect`, and what it must find in the kernels. It runs in a subprocess, away from the interpreter."""

import os
import re
import subprocess
import sys
from collections import Counter

import pytest
from cli_support import ROOT, copy_project

from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.kernels.common.params import Variant
from mixed_mla.rows import AiterSplitRow, TritonRow
from mixed_mla_cli.commands.inspect import choose_rows
from mixed_mla_cli.compiler import machine_code

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def inspect(*arguments, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | environment
    command = [sys.executable, "-m", "mixed_mla_cli", "inspect", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def inspect_table(folder, target, gpu, *rows):
    """With these rows, in turn, for the eight shapes."""
    keys = [(batch, kv_len) for batch in (4, 32, 64, 256) for kv_len in (1024, 8192)]
    table = ", ".join(f"{key}: {rows[i % len(rows)]}" for i, key in enumerate(keys))
    (copy_project(folder) / "configs.py").write_text(f"from mixed_mla.rows import *\nTABLES = {{{gpu!r}: {{{table}}}}}")
    return inspect("--target", target, "--dir", folder)


def reports(run):
    """Each variant's facts, by its title."""
    blocks = re.findall(r"^\[\d+\] (.*)\n((?:    .*\n)+)", run.stdout, re.MULTILINE)
    return {title: dict(re.findall(r"    (FAILED|\S.*?)(?:: |  +)(.*)", facts)) for title, facts in blocks}


def counts(text):
    return Counter({name: int(count) for count, name in re.findall(r"(\d+) x ([^,]+)", text)})


def assert_good_gfx950_loop(title, facts, token_bytes):
    tile, warps = map(int, re.search(r"tile (\d+), (\d+) warps", title).groups())
    assert counts(facts["cache loads"])["16 bytes"] * 16 * 64 * warps == tile * token_bytes
    # Both products, each done once; MXFP4's values also pass through a 32 x 32 identity.
    expected = 16 * tile * (576 + 512) + (32 * tile * 512 if "mxfp4" in title else 0)
    depths = {re.match(r"v_mfma_f32_16x16x(\d+)", name)[1]: count for name, count in counts(facts["matrix"]).items()}
    assert sum(16 * 16 * int(depth) * count for depth, count in depths.items()) * warps == expected


@pytest.mark.parametrize(
    ("kv_format", "token_bytes", "conversion", "transposing_read"),
    [
        ("bf16", 1152, "none", "ds_read_b64_tr_b16"),
        ("fp8", 576, "v_cvt_scalef32_pk_bf16_fp8", "ds_read_b64_tr_b8"),
        ("mxfp4", 288, "v_cvt_scalef32_pk_bf16_fp4", "ds_read_b64_tr_b16"),
    ],
)
def test_shipped_gfx950_rows_meet_their_targets(kv_format, token_bytes, conversion, transposing_read):
    run = inspect("--target", "gfx950", "--kv-format", kv_format)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count(f"TritonRow(kv_format={kv_format!r}") == 8
    variants = reports(run)
    assert any("portable loop" in title for title in variants)
    assert any("aiter's guard" in title for title in variants) == (kv_format != "mxfp4")
    for title, facts in variants.items():
        assert facts["spills"] == "none", title
        assert float(facts["shared memory"].split()[0]) <= 160
        if "second launch" not in title:
            assert_good_gfx950_loop(title, facts, token_bytes)
            assert conversion in facts["conversions"]
            assert transposing_read in facts["transposing reads"]
    bundles = re.findall(r"^Kernel variants in .*: (\d+)", run.stdout, re.MULTILINE)
    assert len(bundles) == 2 and all(1 <= int(count) <= 4 for count in bundles)


def test_fp8_math_is_native_on_gfx950(tmp_path):
    run = inspect_table(tmp_path, "gfx950", "MI355X", 'TritonRow(programs=512, math="fp8")')
    assert run.returncode == 0, run.stdout + run.stderr
    [(title, facts)] = reports(run).items()
    assert_good_gfx950_loop(title, facts, 576)
    assert set(counts(facts["matrix"])) == {"v_mfma_f32_16x16x128_f8f6f4", "v_mfma_f32_16x16x32_fp8_fp8"}
    assert "ds_read_b64_tr_b8" in facts["transposing reads"]
    assert (facts["spills"], facts["occupancy"]) == ("none", "2 x 4 warps a processor")


def test_the_nvidia_word_loads_are_pipelined_and_fit_99_kib(tmp_path):
    run = inspect_table(tmp_path, "sm80", "A100", "TritonRow(programs=108, tile=64, stages=3)")
    assert run.returncode == 0, run.stdout + run.stderr
    [facts] = reports(run).values()
    assert (facts["spills"], facts["cache loads"]) == ("none", "18 x 16 bytes")
    assert "HMMA" in facts["matrix"] and "LDSM" in facts["transposing reads"]
    assert 2 * 64 * 576 / 1024 < float(facts["shared memory"].split()[0]) <= 99  # two tiles in flight


def test_rows_that_cannot_fit_or_run_fail(tmp_path):
    too_large = 'TritonRow(kv_format="bf16", programs=256, tile=64)'
    rows = too_large, "HopperRow(programs=256)", 'TritonRow(programs=256, merge="wait")'
    run = inspect_table(tmp_path, "gfx942", "MI300X", *rows)
    assert run.returncode == 1, run.stdout + run.stderr
    failures = [facts["FAILED"] for facts in reports(run).values()]
    for failure, reason in zip(failures, ("does not fit", "needs sm90", "needs an NVIDIA GPU"), strict=True):
        assert reason in failure


def test_it_refuses_the_interpreter():
    run = inspect("--target", "gfx950", TRITON_INTERPRET="1")
    assert run.returncode == 2 and "TRITON_INTERPRET" in run.stderr


def crash(variant):
    os.write(2, b"Assertion failed\nand a long listing\n")
    os._exit(134)


def refuse(variant):
    raise RuntimeError("in the outer function") from ValueError("a listing\nno such type")


@pytest.mark.parametrize(("compiler", "message"), [(crash, "crashed: Assertion failed$"), (refuse, "^no such type$")])
def test_a_compiler_failure_is_reported_in_a_line(monkeypatch, compiler, message):
    monkeypatch.setattr(machine_code, "compile_variant", compiler)
    with pytest.raises(machine_code.BuildError, match=message):
        machine_code.build(Variant("portable", "gfx950", "bf16"))


def test_table_rows_count_where_backend_and_format_agree():
    mine, aiter = TritonRow(programs=7), AiterSplitRow(splits=16)
    table, device_info = {(4, 1024): aiter, (5, 500): mine}, KNOWN_DEVICES["gfx950"]
    choices = {choice.shape[:2]: choice for choice in choose_rows(table, None, device_info)}
    assert len(choices) == 9
    assert [choice.row for choice in choices.values() if choice.is_listed] == [mine]
    assert choices[4, 1024].unforced == aiter
    assert not any(choice.is_listed for choice in choose_rows(table, "bf16", device_info))
