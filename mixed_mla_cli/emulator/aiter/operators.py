"""Models of aiter's reducer and quantisers, with its names and parameters."""

import itertools

import torch

from mixed_mla_cli.emulator.aiter.planner import require_modelled

REDUCE_SCHEMA = (
    "mla_reduce_v1(Tensor partial_output, Tensor partial_lse, Tensor reduce_indptr, Tensor? reduce_final_map, "
    "Tensor reduce_partial_map, int max_seqlen_q, Tensor final_output, Tensor? final_lse=None) -> ()"
)


def mla_reduce_v1(
    partial_output: torch.Tensor,
    partial_lse: torch.Tensor,
    reduce_indptr: torch.Tensor,
    reduce_final_map: torch.Tensor | None,
    reduce_partial_map: torch.Tensor,
    max_seqlen_q: int,
    final_output: torch.Tensor,
    final_lse: torch.Tensor | None = None,
) -> None:
    """A sequence that was not split is left as the attention kernel wrote it."""
    require_modelled(max_seqlen_q=(max_seqlen_q, 1))
    _, heads, width = final_output.shape
    values, lses = partial_output.view(-1, heads, width), partial_lse.view(-1, heads, 1)
    for sequence, (begin, end) in enumerate(itertools.pairwise(reduce_indptr.tolist())):
        if end - begin > 1:
            row = sequence if reduce_final_map is None else int(reduce_final_map[sequence, 0])
            partials = reduce_partial_map[begin:end]
            final_output[row] = (values[partials] * lses[partials].softmax(0)).sum(0)
            if final_lse is not None:
                final_lse[row] = lses[partials, :, 0].logsumexp(0)


def static_per_tensor_quant(out: torch.Tensor, input: torch.Tensor, scale: torch.Tensor) -> None:
    largest = torch.finfo(out.dtype).max
    out.copy_((input.float() / scale).clamp(-largest, largest).view(out.shape))


def dynamic_per_tensor_quant(out: torch.Tensor, input: torch.Tensor, scale: torch.Tensor) -> None:
    scale.copy_(input.abs().max().float() / torch.finfo(out.dtype).max)
    static_per_tensor_quant(out, input, scale)
