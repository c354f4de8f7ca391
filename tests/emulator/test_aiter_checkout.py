"""aiter's own kernels run only where AITER_CHECKOUT names a checkout. The models of its host side need none."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from cli_support import ROOT, append, copy_project

from mixed_mla_cli.emulator import EmulationError, Gpu
from mixed_mla_cli.emulator.aiter import operators, planner
from mixed_mla_cli.emulator.aiter.disassembly import find_objdump
from mixed_mla_cli.emulator.aiter.launcher import Launcher
from mixed_mla_cli.emulator.kernel import Kernel


def busiest(queues):
    return max(sum(item.end - item.begin for item in queue) for queue in queues)


# From aiter's own planners, built for a CPU.
@pytest.mark.parametrize(
    ("batch", "kv_len", "by_load", "by_sequence"),
    [(32, 1024, 160, 208), (64, 1024, 320, 256), (32, 8192, 1056, 1024), (64, 8192, 2112, 2048)],
)
def test_the_busiest_cu_gets_what_aiter_gives_it(batch, kv_len, by_load, by_sequence):
    kv_indptr = range(0, (batch + 1) * kv_len, kv_len)
    assert busiest(planner.plan_by_load(kv_indptr, 16, -1)) == by_load
    assert busiest(planner.plan_by_sequence(kv_indptr, 16, 32)) == by_sequence


def plan(kv_lens, fast_mode, intra_batch_mode, splits):
    modes = {"fast_mode": fast_mode, "intra_batch_mode": intra_batch_mode}
    sizes = planner.get_mla_metadata_info_v1(len(kv_lens), 1, 16, None, None, False, num_kv_splits=splits, **modes)
    addresses, indptr, items, *maps = (torch.empty(size, dtype=dtype) for size, dtype in sizes)
    offsets = (
        torch.arange(len(kv_lens) + 1),
        torch.tensor([0, *itertools.accumulate(kv_lens)]),
        torch.ones(len(kv_lens)),
    )
    planner.get_mla_metadata_v1(*offsets, 16, 1, True, addresses, items, indptr, *maps, max_split_per_batch=32, **modes)
    return items[: indptr[-1]].tolist(), maps


@pytest.mark.parametrize("fast_mode", [True, False])
def test_a_plan_and_the_reducer_give_each_sequence_its_mean(fast_mode):
    kv_lens = [5000, 200, 200, 1028, 777]
    items, maps = plan(kv_lens, fast_mode, not fast_mode, 32)
    values = torch.randn(sum(kv_lens), 16, 2, generator=torch.Generator().manual_seed(0))
    partials, lses, out = (
        torch.zeros(len(maps[2]), 1, 16, 2),
        torch.zeros(len(maps[2]), 1, 16, 1),
        torch.zeros(5, 16, 2),
    )
    for sequence, partial, _, _, begin, end, _, _ in items:
        if partial < 0:
            out[sequence] = values[begin:end].mean(0)
        else:
            partials[partial], lses[partial] = values[begin:end].mean(0), torch.tensor(end - begin).log()
    operators.mla_reduce_v1(partials, lses, *maps, 1, out)
    torch.testing.assert_close(out, torch.stack([each.mean(0) for each in values.split(kv_lens)]))


def test_what_would_corrupt_memory_or_has_no_model_is_an_error():
    with pytest.raises(RuntimeError, match="would write .* entries to work_info_set"):
        plan([5000, 200], True, True, 2)
    with pytest.raises(RuntimeError, match="would divide by 0"):
        plan([195], False, True, 32)
    with pytest.raises(EmulationError, match="only with num_head_qo=16, got 128"):
        planner.get_mla_metadata_info_v1(1, 1, 128, None, None, False)


def test_another_version_or_an_old_disassembler_is_refused(tmp_path, monkeypatch):
    (tmp_path / "hsa/gfx950/mla").mkdir(parents=True)
    (tmp_path / "hsa/gfx950/mla/mla_asm.csv").write_text("qType,kvType,lse\n")
    with pytest.raises(EmulationError, match="git checkout f3be04a1"):
        Launcher(tmp_path, Gpu())
    (objdump := tmp_path / "objdump").write_text("#!/bin/sh\necho LLVM version 14.0.6\n")
    objdump.chmod(0o755)
    monkeypatch.setenv("LLVM_OBJDUMP", str(objdump))
    with pytest.raises(EmulationError, match="needs llvm-objdump 20 or later"):
        find_objdump()


def test_a_disassemblers_listing_is_understood():
    listing = """k.co:\tfile format elf64-amdgpu\n\nDisassembly of section .text:\n\n0000000000000100 <k>:
\ts_branch label_0008        // 000000000100: BF820001\n\ts_nop 0// 000000000104: BF800000\n
0000000000000108 <label_0008>:\n\ts_endpgm       // 000000000108: BF810000\n\t.amdhsa_next_free_vgpr 512\n"""
    kernel = Kernel("k", listing)
    assert [instruction.text for instruction in kernel.code] == ["s_branch label_0008", "s_nop 0", "s_endpgm"]
    assert (kernel.code[0].operands[0].value, kernel.descriptor) == (2, {"next_free_vgpr": 512})


@pytest.mark.skipif("AITER_CHECKOUT" not in os.environ, reason="needs AITER_CHECKOUT, and a recent llvm-objdump")
def test_each_of_aiters_five_kernels_passes_the_check(tmp_path):
    rows = [
        "AiterSplitRow(splits=2)",
        "AiterSplitRow(splits=2, kv_format='bf16')",
        "AiterPersistentRow(kv_format='bf16')",
    ]
    rows += ["AiterPersistentRow(q_format='bf16')", "AiterPersistentRow(q_format='fp8', fast_mode=False)"]
    for batch, row in enumerate(rows, 1):
        append(
            (tmp_path if batch > 1 else copy_project(tmp_path)) / "configs.py",
            f"TABLES['MI355X'][{batch}, 600] = {row}\n",
        )
    options = ["--dir", tmp_path, "--aiter", os.environ["AITER_CHECKOUT"], "--shapes", "1x600,2x600,3x600,4x600,5x600"]
    command = [sys.executable, "-m", "mixed_mla_cli", "check", "--target", "gfx950", *options]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert len({line.split()[0] for line in run.stdout.splitlines() if line.startswith("    mla_")}) == 5
