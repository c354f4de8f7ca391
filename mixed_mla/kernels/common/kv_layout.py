"""What describes a way of indexing the cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class KVLayout(NamedTuple):
    """Four jit functions. Loads are apart from the checks of their results, so that a loop can issue them early.

    load_extent(params, sequence, mask, V)    -> whatever the layout stores for each sequence
    check_extent(params, extent, V)           -> (start, length, whether they are in range)
    load_ids(params, work, token, V)          -> whatever it stores for each token, unchecked; only for token < work.end
    locate(params, work, token, ids, V)       -> (page, place in the page, whether there is a token at all)
    """

    load_extent: Any
    check_extent: Any
    load_ids: Any
    locate: Any
    has_ids: bool = True  # so a page may be out of range
    has_id_per_page: bool = False  # the tokens of a page share an id
    has_gaps: bool = False  # `locate` may find no token


@triton.jit
def saturate_index(index: tl.tensor) -> tl.tensor:
    """As int32. An int64 that does not fit stays out of range, and never becomes -1."""
    if index.dtype == tl.int64:
        index = tl.minimum(tl.maximum(index, -2), 0x7FFFFFFF).to(tl.int32)
    return index


@triton.jit
def load_range(indptr: tl.tensor, sequence: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return tl.load(indptr + sequence, mask=mask, other=0), tl.load(indptr + sequence + 1, mask=mask, other=0)


@triton.jit
def check_range(bounds: tl.tuple, size: tl.tensor) -> tl.tuple:
    """The start and length of a pair of offsets, and whether they lie within `size`."""
    begin, end = saturate_index(bounds[0]), saturate_index(bounds[1])
    return begin, end - begin, (begin >= 0) & (begin <= end) & (end <= size)
