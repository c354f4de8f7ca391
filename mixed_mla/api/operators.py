"""The torch operators that stand for the decode calls under torch.compile, and for tensors that wrap others."""

import ast
import functools
import operator
from typing import Any

import torch
from torch import Tensor

from mixed_mla.api.arguments import Settings, empty_outputs, prepare_library_call
from mixed_mla.api.checks import widths_with
from mixed_mla.api.tracing import as_bytes, traceable_hint
from mixed_mla.problem import Tensors
from mixed_mla.rows import ROW_TYPES, Row, check_row
from mixed_mla.runtime.launch_cache import Inputs, run_call

# name: (type, default). They are the fields of Tensors and Settings, with `_number` on the scales of the second.
_PARAMETERS: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(Tensors._fields[:-2], ("Tensor?", None)),
    **dict.fromkeys(("sm_scale", "q_scale_number", "kv_scale_number"), ("float?", None)),
    "causal": ("bool", True),
    "max_q_len": ("SymInt?", None),
    "v_head_dim": ("int?", None),
    "math": ("str", "16-bit"),
    "return_lse": ("bool", False),
    "row": ("str", ""),
    "like_flash_mla": ("bool", False),
}
# Each operator's layout and first parameters. The others follow in the order above.
_OPERATORS = {
    "decode": ("ragged", "q kv qo_indptr kv_indptr kv_scale sm_scale max_q_len return_lse row"),
    "decode_paged": ("paged", "q kv kv_indices kv_lens kv_scale sm_scale return_lse row"),
    "decode_sparse": ("topk", "q kv kv_indices kv_scale sm_scale return_lse row"),
}


def _define(name: str, kv_layout: str, first: str) -> tuple[Any, Any]:
    """`name` returns [out] or [out, lse]. `name`_out fills `out`, and returns the LSE or else an empty tensor."""
    names = list(dict.fromkeys([*first.split(), *_PARAMETERS]))
    defaults = {each: _PARAMETERS[each][1] for each in names}
    schema = ", ".join(f"{_PARAMETERS[each][0]} {each}={defaults[each]!r}" for each in names).replace("'", '"')

    def bind(args: tuple[Any, ...], out: Tensor | None) -> tuple[Tensors, Settings]:
        values = defaults | dict(zip(names, args, strict=False)) | {"out": out, "lse": None}
        given = Tensors._make(values[role] for role in Tensors._fields)
        is_page_list = kv_layout == "ragged" and given.kv_indices is not None
        values |= {"q_scale": values["q_scale_number"], "kv_scale": values["kv_scale_number"]}
        values |= {"kv_layout": "page_list" if is_page_list else kv_layout, "row": _row_from(values["row"])}
        return given, Settings._make(values[field] for field in Settings._fields)

    def register(suffix: str, schema: str, wrap: Any, **options: Any) -> Any:
        real = wrap(lambda given, settings: run_call(given[:-2], given.out, settings, prepare_library_call))
        defined = torch.library.custom_op(f"mixed_mla::{name}{suffix}", real, schema=schema, **options)
        defined.register_fake(wrap(_fake_results))
        return getattr(torch.ops.mixed_mla, name + suffix).default

    def returning(run: Any) -> Any:
        return lambda *args: [result for result in run(*bind(args, None)) if result is not None]

    def filling(run: Any) -> Any:
        def fill(out: Tensor, *args: Any) -> Tensor:
            lse = run(*bind(args, out))[1]
            return out.new_empty(0, dtype=torch.float32) if lse is None else lse

        return fill

    return (
        register("", f"({schema}) -> Tensor[]", returning, mutates_args=()),
        register("_out", f"(Tensor(a!) out, {schema}) -> Tensor", filling, mutates_args=("out",)),
    )


def _fake_results(given: Tensors, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """Only the shapes. The real call checks the arguments."""
    columns = int(given.q.shape[-1])
    widths = widths_with(columns) if given.q_rope is None else None
    return empty_outputs(given.q, widths.latent if widths else columns, None, settings.return_lse)


_DEFINED = {kv_layout: _define(name, kv_layout, first) for name, (kv_layout, first) in _OPERATORS.items()}
_DEFINED["page_list"] = _DEFINED["ragged"]


def call_operator(inputs: Inputs, out: Tensor | None, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """As `run_call`, in a form that torch can trace and dispatch."""
    # There is no backward pass, so nothing may ask for one.
    by_role = zip(Tensors._fields, inputs, strict=False)
    arguments: dict[str, Any] = {role: as_bytes(t.detach()) if isinstance(t, Tensor) else t for role, t in by_role}
    arguments.update(
        sm_scale=settings.sm_scale,
        q_scale_number=settings.q_scale,
        kv_scale_number=settings.kv_scale,
        causal=settings.causal,
        max_q_len=traceable_hint(settings.max_q_len),
        v_head_dim=traceable_hint(settings.v_head_dim),
        math=settings.math,
        return_lse=settings.return_lse,
        row=_row_text(settings.row),
        like_flash_mla=settings.like_flash_mla,
    )
    returning, filling = _DEFINED[settings.kv_layout]
    if out is None:
        results = returning(**arguments)
        return results[0], results[1] if settings.return_lse else None
    lse = filling(out, **arguments)
    return out, lse if settings.return_lse else None


def _row_text(row: Row | None) -> str:
    """A row as an operator's argument, which cannot be a dataclass: its kind and settings, as a Python literal."""
    if row is None:
        return ""
    if type(row).__name__ not in ROW_TYPES:
        check_row(row)
    settings = ""
    for name in row.allowed:
        value = getattr(row, name)
        value = operator.index(value) if type(value) is int else value  # pins an int that the tracer made symbolic
        settings += f"{name!r}: {value!r}, "
    return f"{type(row).__name__!r}, {{{settings}}}"


@functools.lru_cache(maxsize=64)
def _row_from(text: str) -> Row | None:
    if not text:
        return None
    kind, settings = ast.literal_eval(text)
    return ROW_TYPES[kind](**settings)
