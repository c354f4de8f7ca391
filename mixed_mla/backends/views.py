"""For launches that need a problem's own views, since a warm call passes the caller's tensors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from mixed_mla.problem import Launch, Problem, Tensors


def bind_with_views(problem: Problem, run: Callable[[Problem], None]) -> Launch:
    """A launch that calls `run` with this problem, moved onto the launch's tensors."""
    forms = [t if t is None else (t.dtype, t.shape, t.stride()) for t in problem.tensors]
    absent: Any = None
    rest = dataclasses.replace(problem, tensors=absent)

    @torch.no_grad()
    def launch(tensors: Tensors) -> None:
        views = [
            None if t is None or form is None else t.view(form[0]).as_strided(*form[1:])
            for t, form in zip(tensors, forms, strict=True)
        ]
        run(dataclasses.replace(rest, tensors=Tensors._make(views)))

    return launch
