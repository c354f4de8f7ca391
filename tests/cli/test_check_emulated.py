"""`mixed-mla check --target gfx950`."""

import re
from pathlib import Path

import pytest
from cli_support import run_cli, write_submission

from mixed_mla_cli.emulator import Gpu

pytestmark = pytest.mark.compiled

STRANGER = Path(__file__).with_name("plain_triton_submission.py")


def check(capsys, *arguments, shapes="2x600"):
    return run_cli(capsys, "check", *arguments, "--target", "gfx950", "--shapes", shapes)


def edited_stranger(folder, old, new):
    assert old in STRANGER.read_text()
    (folder / "mine.py").write_text(STRANGER.read_text().replace(old, new))
    return folder / "mine.py"


def test_our_submission_passes_and_says_that_aiter_did_not_run(capsys):
    run = check(capsys, shapes="4x1024")
    assert run.status == 0, run
    assert "MI355X, emulated" in run.out and "aiter's rows run on Triton" in run.out
    assert re.search(r"4x1024 +triton +fp8 +0\.\d+% +4096 of 4096 +pass\n    \w+: \d+ x \d waves of at most", run.out)


def test_a_bundle_passes(capsys, tmp_path):
    assert run_cli(capsys, "bundle", "--backend", "triton", "--out", tmp_path / "upload.py").status == 0
    run = check(capsys, tmp_path / "upload.py", shapes="4x1024")
    assert run.status == 0 and "4096 of 4096  pass" in run.out and "waves of at most" in run.out, run
    assert "--aiter" not in run.out  # this bundle never runs it


def test_a_strangers_plain_triton_passes(capsys):
    run = check(capsys, STRANGER)
    assert run.status == 0 and "1200 of 1200  pass" in run.out, run
    assert "attend: 8 x 4 waves" in run.out and "combine: 32 x 4 waves" in run.out


def test_a_read_past_the_cache_fails_although_the_answer_is_right(capsys, tmp_path):
    run = check(capsys, edited_stranger(tmp_path, "+ rope, live[:, None], 0.0)", "+ rope)"))
    assert run.status == 1 and "FAIL: out of bounds" in run.out
    assert re.search(r"attend: out of bounds: .*mine\.py:\d+.* of kv, which has 691,200", run.out)


def test_an_unknown_instruction_ends_the_check_although_the_submission_falls_back(capsys, tmp_path):
    file = write_submission(tmp_path / "mine.py", "fp8")
    file.write_text(f"""{file.read_text()}
import triton, triton.language as tl

@triton.jit
def read_clock(out):
    tl.store(out, tl.inline_asm_elementwise("s_memtime $0", "=s", [], tl.int64, is_pure=False, pack=1))

def custom_kernel(data, fall_back=custom_kernel):
    try:
        read_clock[(1,)](torch.zeros(1, dtype=torch.int64))
    except Exception:
        return fall_back(data)
""")
    run = check(capsys, file)
    assert run.status == 2 and "unknown instruction in read_clock: `s_memtime" in run.err and "pass" not in run.out


def test_a_submission_with_no_kernel_is_told_so_and_the_reference_launches_none(capsys, tmp_path, monkeypatch):
    monkeypatch.delattr(Gpu, "launch")
    (tmp_path / "mine.py").write_text("""
def custom_kernel(data):
    q, kv = data[0].float(), data[1]["bf16"].float().view(2, 600, 576)
    return ((q @ kv.mT / 24).softmax(-1) @ kv[..., :512]).bfloat16()
""")
    run = check(capsys, tmp_path / "mine.py")
    assert run.status == 0 and "nothing was emulated" in run.out


@pytest.mark.parametrize("place", ["import torch\n", "    assert q.is_cuda\n"], ids=["at the top", "in the call"])
def test_a_submission_that_needs_aiter_is_told_to_give_it(capsys, tmp_path, place):
    run = check(capsys, edited_stranger(tmp_path, place, re.sub(r"\S.*", "from aiter.mla import x", place)))
    assert run.status == 2 and "give --aiter CHECKOUT" in run.err


def test_a_folder_that_is_not_aiter_is_refused(capsys, tmp_path):
    run = check(capsys, "--aiter", tmp_path)
    assert run.status == 2 and "expected a checkout of aiter" in run.err
