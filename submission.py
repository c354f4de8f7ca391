"""MLA decode for GPU MODE's amd-mixed-mla leaderboard.

Upload dist/submission.py, which `mixed-mla bundle` writes: the runner takes one file, and that one holds this file,
configs.py and the library code that they use.
"""

from typing import Any

import torch

from configs import TABLES
from mixed_mla.api.competition import plan_competition, run_competition
from mixed_mla.rows import Row, check_row

# Set these to force one backend or cache format on every shape. Table rows that agree with them still count.
BACKEND: str | None = None
KV_FORMAT: str | None = None


def custom_kernel(data: Any) -> torch.Tensor:
    """Attend to every token. `data` is (q, kv_data, qo_indptr, kv_indptr, config); returns (total_q, heads, 512)."""
    return run_competition(data, TABLES, BACKEND, KV_FORMAT, None)


def choose_row(data: Any) -> Row:
    """The row that `custom_kernel` runs for this input on this machine."""
    return plan_competition(data, TABLES, BACKEND, KV_FORMAT).row


def run_row(data: Any, row: Row) -> torch.Tensor:
    """`custom_kernel` with the given row, which raises if it cannot run here."""
    check_row(row)
    return run_competition(data, {}, None, row.kv_format, row)
