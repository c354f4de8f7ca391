"""The library's calls on a Batch, in each form that they take."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

import mixed_mla
from mixed_mla.api.arguments import Settings, prepare_library_call
from mixed_mla.problem import Problem, Tensors
from mixed_mla.rows import Row
from mixed_mla.runtime.dispatch import select_row
from mixed_mla_cli.bench.answers import Question
from mixed_mla_cli.bench.batch import SM_SCALE, WIDTHS, Batch, Paging, Scaled, paging_for
from mixed_mla_cli.bench.timing import Call


def _pair(whole: Tensor) -> tuple[Tensor, Tensor]:
    return whole[..., : WIDTHS.latent].contiguous(), whole[..., WIDTHS.latent :].contiguous()


class LibraryCall(NamedTuple):
    form: str  # one of suites.INPUT_FORMS, "ragged_q_no_hint", "decode_sparse", "decode" or "graph"
    kv_format: str
    q_dtype: str = "bf16"
    math: str = "16-bit"
    page_size: int = 64
    row: Row | None = None  # the user's

    @property
    def question(self) -> Question:
        return Question(self.kv_format, self.q_dtype, self.form != "not_causal", self.form == "sinks")

    def paging(self, suite: str) -> Paging:
        if self.form in ("decode", "graph"):  # a ragged cache has pages of one token, in order
            return Paging(1, is_shuffled=False)
        return paging_for(suite, self.page_size)

    def is_distinct(self, q_len: int) -> bool:
        """False for a form that these tensors cannot take, or in which they are the plain call's."""
        return {
            "separate_rope": self.kv_format in ("bf16", "fp8"),
            "float_scales": "fp8" in (self.kv_format, self.q_dtype),
            "q_3d": q_len == 1,
        }.get(self.form, True)

    def _arguments(self, batch: Batch, cache: Scaled) -> tuple[Callable[..., Tensor], dict[str, Any]]:
        flat_q, q_scale = batch.q(self.q_dtype)
        shared = {"sm_scale": SM_SCALE, "q_scale": q_scale, "kv_scale": cache.scale, "math": self.math, "row": self.row}
        ragged = {"q": flat_q, "qo_indptr": batch.qo_indptr, "max_q_len": max(batch.q_lens)}
        if self.form in ("decode", "graph"):
            return mixed_mla.decode, shared | ragged | {"kv": cache.values[:, 0], "kv_indptr": batch.page_indptr}
        q = batch.by_sequence(flat_q) if batch.has_equal_queries else flat_q
        if self.form == "decode_sparse":
            indices = batch.by_sequence(batch.indices)
            return mixed_mla.decode_sparse, shared | {"q": q, "kv_pages": cache.values, "indices": indices}
        shared |= {"q": q, "kv_lens": batch.kv_lens}
        if self.form == "page_list":
            pages = {"kv": cache.values, "kv_indptr": batch.page_indptr, "kv_indices": batch.page_ids}
            return mixed_mla.decode, shared | pages | {"qo_indptr": None}
        scales = {name: shared[name] for name in ("q_scale", "kv_scale") if isinstance(shared[name], Tensor)}
        changes: dict[str, Callable[[], dict[str, Any]]] = {
            "decode_paged": dict,
            "q_pair": lambda: {"q": _pair(q)},
            "separate_rope": lambda: {"kv_pages": _pair(cache.values)},
            "q_3d": lambda: {"q": flat_q},
            "ragged_q": lambda: ragged,
            "ragged_q_no_hint": lambda: ragged | {"max_q_len": None},
            "float_scales": lambda: {name: scale.item() for name, scale in scales.items() if scale.numel() == 1},
            "sinks": lambda: {"sinks": batch.sinks},
            "not_causal": lambda: {"causal": False},
            "int64": lambda: {"block_table": batch.block_table.long(), "kv_lens": batch.kv_lens.long()},
        }
        plain = shared | {"kv_pages": cache.values, "block_table": batch.block_table}
        return mixed_mla.decode_paged, plain | changes[self.form]()

    def bind(self, batch: Batch, cache: Scaled) -> Call:
        function, arguments = self._arguments(batch, cache)
        return functools.partial(function, **arguments)

    def choose(self, batch: Batch, cache: Scaled, backend: str | None) -> tuple[Problem, Row]:
        """The problem that the library makes of this call, in meta tensors, and the row that it chooses."""
        function, arguments = self._arguments(batch, cache)
        layout = {mixed_mla.decode_paged: "paged", mixed_mla.decode_sparse: "topk"}.get(function)
        roles = {"kv_pages": "kv", "block_table": "kv_indices", "indices": "kv_indices"}
        given: dict[str, Any] = {roles.get(name, name): value for name, value in arguments.items()}
        for name in ("q", "kv"):
            if isinstance(given[name], tuple):
                given[name], given[f"{name}_rope"] = given[name]
        tensors: dict[str, Any] = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        settings = {"kv_layout": layout or ("page_list" if "kv_indices" in given else "ragged"), "return_lse": False}
        settings |= {"causal": True, "q_scale": 1.0}
        settings |= {name: value for name, value in given.items() if name not in tensors}
        problem, row, _ = prepare_library_call(
            Tensors._make(tensors.get(name) for name in Tensors._fields),
            tuple(settings.get(name) for name in Settings._fields),
        )
        if backend and not self.row:
            row = select_row(problem, None, backend, is_serving=True)
        meta = (t if t is None else t.new_empty_strided(t.shape, t.stride(), device="meta") for t in problem.tensors)
        return replace(problem, tensors=Tensors._make(meta)), row
