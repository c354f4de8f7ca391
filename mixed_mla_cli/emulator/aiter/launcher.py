"""A model of the host function that picks one of aiter's attention kernels and launches it."""

import csv
import functools
import struct
from pathlib import Path

import torch

from mixed_mla_cli.emulator.aiter.disassembly import disassemble
from mixed_mla_cli.emulator.aiter.planner import require_modelled
from mixed_mla_cli.emulator.errors import EmulationError
from mixed_mla_cli.emulator.gpu import Gpu
from mixed_mla_cli.emulator.kernel import Kernel

PINNED_COMMIT = "f3be04a1"  # the leaderboard's. Later ones pass other arguments, and list kernels with more columns
_TABLE = Path("hsa/gfx950/mla/mla_asm.csv")
_COLUMNS = ["qType", "kvType", "Gqa", "ps", "qSeqLen", "prefill", "causal", "knl_name", "co_name"]
_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float8_e4m3fn: "fp8", torch.float8_e4m3fnuz: "fp8"}
_WAVES = 4
_ARGUMENT_BYTES = 16  # each is padded to this


@functools.lru_cache(16)
def _kernel(path: Path) -> Kernel:
    return Kernel(path.stem, disassemble(path), hand_scheduled=True)


class Launcher:
    def __init__(self, checkout: Path, gpu: Gpu) -> None:
        self._table, self.gpu = checkout / _TABLE, gpu
        if not self._table.is_file():
            raise EmulationError(f"expected a checkout of aiter, but {checkout} has no {_TABLE}")
        table = csv.DictReader(self._table.read_text().splitlines())
        if table.fieldnames != _COLUMNS:
            raise EmulationError(
                f"expected the leaderboard's aiter, but {checkout} is another; run `git checkout {PINNED_COMMIT}` there"
            )
        self._kernels = [row for row in table if (row["Gqa"], row["prefill"]) == ("16", "0")]

    def _kernel_for(self, q: torch.Tensor, kv: torch.Tensor, is_persistent: bool) -> Kernel:
        """The one built for the fewest query tokens."""
        wanted = _TYPE_NAMES.get(q.dtype), _TYPE_NAMES.get(kv.dtype), str(int(is_persistent))
        rows = [row for row in self._kernels if (row["qType"], row["kvType"], row["ps"]) == wanted]
        if not rows:
            mode = "persistent" if is_persistent else "non-persistent"
            raise RuntimeError(f"aiter has no {mode} kernel for a Q of {q.dtype} and a cache of {kv.dtype}")
        return _kernel(self._table.with_name(min(rows, key=lambda row: int(row["qSeqLen"]))["co_name"]))

    def mla_decode_stage1_asm_fwd(
        self,
        Q: torch.Tensor,
        KV: torch.Tensor,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        kv_page_indices: torch.Tensor,
        kv_last_page_lens: torch.Tensor,
        num_kv_splits_indptr: torch.Tensor | None,
        work_meta_data: torch.Tensor | None,
        work_indptr: torch.Tensor | None,
        work_info_set: torch.Tensor | None,
        max_seqlen_q: int,
        page_size: int,
        nhead_kv: int,
        softmax_scale: float,
        splitData: torch.Tensor,
        splitLse: torch.Tensor,
        output: torch.Tensor,
        q_scale: torch.Tensor | None = None,
        kv_scale: torch.Tensor | None = None,
    ) -> None:
        heads, splits = Q.shape[1], splitData.shape[1]
        require_modelled(heads=(heads, 16), max_seqlen_q=(max_seqlen_q, 1), nhead_kv=(nhead_kv, 1))
        if not Q.is_contiguous() or KV.ndim != 4 or KV.shape[3] != Q.shape[2]:
            raise RuntimeError("aiter needs a contiguous Q, and a cache of (pages, page size, 1, Q's width)")
        if num_kv_splits_indptr is not None:
            grid, schedule = (1, len(qo_indptr) - 1, splits), num_kv_splits_indptr
        elif work_meta_data is not None and work_indptr is not None:
            grid, schedule = (len(work_indptr) - 1, 1, 1), work_meta_data
        else:
            raise RuntimeError("aiter needs num_kv_splits_indptr, or else work_meta_data and work_indptr")
        arguments: dict[str, torch.Tensor | float | None] = {
            "splitData": splitData,
            "splitLse": splitLse,
            "Q": Q,
            "KV": KV,
            "kv_indptr": kv_indptr,
            "kv_page_indices": kv_page_indices,
            "kv_last_page_lens": kv_last_page_lens,
            "softmax_scale": float(softmax_scale),
            "query rows": heads,
            "splits": splits,
            "query bytes": Q.stride(0) * Q.itemsize,
            "page bytes": KV.stride(0) * KV.itemsize,
            "log2 of the page size": page_size.bit_length() - 1,
            "qo_indptr": qo_indptr,
            "the schedule": schedule,
            "output": output,
            "q_scale": q_scale,
            "kv_scale": kv_scale,
            "splits, of which 1 means a bf16 result": splits,
        }
        tensors = arguments | {"work_indptr": work_indptr, "work_info_set": work_info_set}  # the schedule has these
        pointers = {name: tensor.data_ptr() for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}
        values = (pointers.get(name, value) or 0 for name, value in arguments.items())
        packed = (struct.pack("<f" if isinstance(value, float) else "<Q", value) for value in values)
        kernel = self._kernel_for(Q, KV, is_persistent=num_kv_splits_indptr is None)
        self.gpu.launch(kernel, grid, _WAVES, b"".join(each.ljust(_ARGUMENT_BYTES, b"\0") for each in packed), pointers)
