"""A tile's way from the cache into the ring, in the hands of one warpgroup."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.indexing import TokenPointers
from mixed_mla.kernels.sm90.compat import copy_tokens, find_addresses
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, place_in


@gluon.jit
def ring_addresses(shared: Shared, V: gl.constexpr) -> gl.tuple:
    return find_addresses((shared.latent, shared.rope) if V.rope else (shared.latent,))


@gluon.jit
def copied_tokens(first: gl.tensor) -> gl.tensor:
    """A tile's tokens as the copies divide them, eight threads a token."""
    return first + gl.arange(0, TILE, gl.SliceLayout(1, gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])))


@gluon.jit
def start_copies(
    shared: Shared, addresses: gl.tuple, tile: gl.tensor, tokens: TokenPointers, policy: gl.tensor, V: gl.constexpr
) -> None:
    LATENT_BYTES: gl.constexpr = 2 * V.latent // V.columns_per_word
    ROPE_BYTES: gl.constexpr = V.rope_bytes
    # Otherwise a line of L2 may end in a token that is not wanted.
    WHOLE_LINES: gl.constexpr = not V.layout.has_ids or (V.layout.has_id_per_page and V.page_size % 4 == 0)
    row, readable = place_in(shared.latent, tile) * TILE, tokens.readable
    copy_tokens(addresses[0] + row * LATENT_BYTES, tokens.latent, readable, policy, LATENT_BYTES, WHOLE_LINES)
    if V.rope:
        copy_tokens(addresses[1] + row * ROPE_BYTES, tokens.rope, readable, policy, ROPE_BYTES, WHOLE_LINES)
