"""MLA decode for GPU MODE's amd-mixed-mla leaderboard.

Upload dist/submission.py, which `mixed-mla bundle` writes: the runner takes one file, and that one holds this file,
configs.py and the library code that they use.

`custom_kernel` keeps one scratch for each device and, as the competition requires, runs on one queue. For calls that
overlap or are captured in a graph, use `mixed_mla.decode`.
"""

import functools
from typing import Any

import torch

from configs import TABLES
from mixed_mla.api.checks import competition_problem, competition_shape, config_values
from mixed_mla.device import describe_device
from mixed_mla.problem import Problem
from mixed_mla.rows import BACKENDS, KV_FORMATS, Row, check_row, table_name_for
from mixed_mla.runtime.dispatch import preferred_backend, require_row, resolve_row, run_problem
from mixed_mla.runtime.launch_cache import run_call
from mixed_mla.runtime.workspace import Workspace

# Set these to force one backend or cache format on every shape. Table rows that agree with them still count.
BACKEND: str | None = None
KV_FORMAT: str | None = None

_device_workspace = functools.cache(Workspace)


def custom_kernel(data: Any) -> torch.Tensor:
    """Attend to every token. `data` is (q, kv_data, qo_indptr, kv_indptr, config); returns (total_q, heads, 512)."""
    try:
        q, kv_data, qo_indptr, kv_indptr, config = data
        backend, kv_format, listed = _look_up(q.device, config)
        kv, kv_scale = (kv_data[kv_format], None) if kv_format == "bf16" else kv_data[kv_format]
        settings = BACKEND, backend, kv_format, listed, config_values(config)
    except (AttributeError, LookupError, TypeError, ValueError):
        _problem_and_row(data)  # raises an error that names the bad argument
        raise
    tensors = q, kv, kv_scale, qo_indptr, kv_indptr, None
    return run_call(tensors, settings, lambda: _problem_and_row(data), _device_workspace)[0]


def choose_row(data: Any) -> Row:
    """The row that `custom_kernel` runs for this input on this machine."""
    return _problem_and_row(data)[1]


def run_row(data: Any, row: Row) -> torch.Tensor:
    """`custom_kernel` with the given row, which raises if it cannot run here."""
    check_row(row)
    problem = competition_problem(data, competition_shape(data), row.kv_format)
    run_problem(problem, require_row(problem, row), _device_workspace)
    return problem.out


def _problem_and_row(data: Any) -> tuple[Problem, Row]:
    if BACKEND is not None and BACKEND not in BACKENDS:
        raise ValueError(f"BACKEND must be None or one of {BACKENDS}, got {BACKEND!r}")
    if KV_FORMAT is not None and KV_FORMAT not in KV_FORMATS:
        raise ValueError(f"KV_FORMAT must be None or one of {KV_FORMATS}, got {KV_FORMAT!r}")
    shape = competition_shape(data)
    backend, kv_format, listed = _look_up(data[0].device, data[4])
    problem = competition_problem(data, shape, kv_format)
    return problem, resolve_row(problem, backend, listed, forced=BACKEND is not None)


def _look_up(device: torch.device, config: dict[str, Any]) -> tuple[str, str, Row | None]:
    """The backend and cache format to use, and the table's row if it has one that agrees with them."""
    device_info = describe_device(device)
    gpu = table_name_for(device_info, tuple(TABLES))
    is_tabled = config["num_heads"] == 16 and config["q_seq_len"] == 1
    listed = TABLES[gpu].get((config["batch_size"], config["kv_seq_len"])) if gpu and is_tabled else None
    backend = BACKEND or (listed.backend if listed else preferred_backend(device_info))
    kv_format = KV_FORMAT or (listed.kv_format if listed else "fp8")
    agrees = listed and listed.backend == backend and listed.kv_format == kv_format
    return backend, kv_format, listed if agrees else None
