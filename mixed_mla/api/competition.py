"""The competition's call: (q, kv_data, qo_indptr, kv_indptr, config)."""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from mixed_mla.api.cache_checks import checked_cache, recheck_for
from mixed_mla.api.checks import (
    HALF_DTYPES,
    MAX_ROWS,
    bad_argument,
    checked_batch,
    checked_index,
    checked_number,
    checked_queries,
    is_plain_tensor,
)
from mixed_mla.device import describe_device
from mixed_mla.formats.registry import CACHE_FORMATS, KV_FORMATS
from mixed_mla.problem import Problem, Shape, Tensors
from mixed_mla.rows import BACKENDS, Row
from mixed_mla.runtime.dispatch import require_row, select_row
from mixed_mla.runtime.launch_cache import Inputs, Prepared, run_call
from mixed_mla.runtime.tables import Tables, competition_choice

_CONFIG_KEYS = (
    *("batch_size", "kv_seq_len", "num_heads", "q_seq_len"),  # a Shape
    *("num_kv_heads", "qk_head_dim", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim", "sm_scale"),
)
_config_values = operator.itemgetter(*_CONFIG_KEYS)


def _parse_competition(
    data: Any, tables: Tables, backend: str | None, kv_format: str | None, row: Row | None
) -> tuple[Inputs, tuple[Any, ...]]:
    """Sort the input into tensors and settings, still unchecked. This much runs on every call."""
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"BACKEND must be None or one of {BACKENDS}, got {backend!r}")
    if not isinstance(data, (tuple, list)) or len(data) != 5:
        got = f"{len(data)} items" if isinstance(data, (tuple, list)) else type(data).__name__
        raise TypeError(f"data must be (q, kv_data, qo_indptr, kv_indptr, config), got {got}")
    q, kv_data, qo_indptr, kv_indptr, config = data
    if not isinstance(q, torch.Tensor):
        raise bad_argument("q", "a tensor", q)
    try:
        values = _config_values(config)
        kv_format, listed = competition_choice(tables, describe_device(q.device), values, kv_format)
    except KeyError as missing:
        raise ValueError(f"config must have the key {missing}, got only {list(config)}") from None
    except (TypeError, IndexError):
        raise TypeError(f"config must be a dict of numbers, got {config!r:.400}") from None
    if kv_format not in KV_FORMATS:
        raise ValueError(f"KV_FORMAT must be None or one of {KV_FORMATS}, got {kv_format!r}")
    try:
        kv, kv_scale = kv_data[kv_format], None
    except (KeyError, TypeError, IndexError):
        got = f"only {list(kv_data)}" if isinstance(kv_data, Mapping) else type(kv_data).__name__
        raise ValueError(f"kv_data must be a dict with the key {kv_format!r}, got {got}") from None
    if isinstance(kv, (tuple, list)) and len(kv) == 2:
        kv, kv_scale = kv
    kv_scale, number = (kv_scale, None) if isinstance(kv_scale, torch.Tensor) else (None, kv_scale)
    inputs = q, None, None, kv, None, kv_scale, qo_indptr, kv_indptr, None, None, None
    return inputs, (values, kv_format, number, backend, listed, row)


def _prepare_competition(given: Tensors, settings: tuple[Any, ...]) -> Prepared:
    """Check the input, and choose its row."""
    config, kv_format, scale, backend, listed, row = settings
    if not (is_plain_tensor(given.q, HALF_DTYPES) and given.q.ndim == 3):
        raise bad_argument("q", "a bfloat16 or float16 tensor (total_q, heads, columns)", given.q)
    q, _, widths = checked_queries(given.q, None)
    (total_q, heads, _), device = q.shape, q.device
    batch = checked_batch(given.qo_indptr, "qo_indptr", device)
    qo_indptr = checked_index(given.qo_indptr, "qo_indptr", (batch + 1,), device)
    kv_indptr = checked_index(given.kv_indptr, "kv_indptr", (batch + 1,), device)

    _, kv_len, _, q_len, *_, sm_scale = config
    expected = (batch, None, heads, None, 1, widths.columns, *widths, widths.latent)
    for key, wanted, got in zip(_CONFIG_KEYS, expected, config, strict=False):
        if wanted is None and (type(got) is not int or not 0 <= got <= MAX_ROWS):
            raise ValueError(f"config[{key!r}] must be an int from 0 to {MAX_ROWS}, got {got!r}")
        if wanted is not None and got != wanted:
            raise ValueError(f"config[{key!r}] must be {wanted} for these tensors, got {got!r}")
    if isinstance(sm_scale, torch.Tensor):
        raise bad_argument("config['sm_scale']", "a number", sm_scale)
    sm_scale = checked_number(sm_scale, "config['sm_scale']")

    name, wanted_format = f"kv_data[{kv_format!r}]", CACHE_FORMATS[kv_format]
    if given.kv_scale is None and scale is None and (wanted_format.has_tensor_scale or wanted_format.scale_block):
        raise bad_argument(name, "a pair (values, scale)", given.kv)
    scale = scale if given.kv_scale is None else given.kv_scale
    cache = checked_cache(given.kv, None, scale, widths, device, name, is_ragged=True)
    if cache.cache_format is not wanted_format:
        raise bad_argument(name, f"in the {kv_format} format", given.kv)

    out = q.new_empty(total_q, heads, widths.latent)
    problem = Problem(
        given._replace(q=q, kv=cache.kv, kv_scale=cache.kv_scale, qo_indptr=qo_indptr, kv_indptr=kv_indptr, out=out),
        describe_device(device),
        kv_format,
        "ragged",
        widths,
        Shape(batch, kv_len, heads, min(q_len, total_q) or 1),
        sm_scale,
        cache.scale_number,
        causal=True,
        math="16-bit",
    )
    row = select_row(problem, listed, backend) if row is None else require_row(problem, row)
    return Prepared(problem, row, recheck_for(cache.cache_format))


def run_competition(
    data: Any, tables: Tables, backend: str | None, kv_format: str | None, row: Row | None
) -> torch.Tensor:
    """With the tables' row or the heuristic's, on a forced backend and format if any; or else with `row`."""
    inputs, settings = _parse_competition(data, tables, backend, kv_format, row)
    return run_call(inputs, None, settings, _prepare_competition)[0]


def plan_competition(
    data: Any, tables: Tables, backend: str | None, kv_format: str | None, row: Row | None = None
) -> Prepared:
    """The problem and row that `run_competition` would run."""
    inputs, settings = _parse_competition(data, tables, backend, kv_format, row)
    return _prepare_competition(Tensors._make((*inputs, None, None)), settings)


def competition_problem(data: Any, row: Row) -> Problem:
    return plan_competition(data, {}, None, row.kv_format, row).problem
