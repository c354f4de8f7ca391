"""What an attention kernel is launched with."""

from typing import Any, NamedTuple


class KernelParams(NamedTuple):
    """One kernel argument. The pointers come first, and are the fields of `Tensors`; absent ones are never read."""

    q: Any
    q_rope: Any  # q again if that holds the rope columns too
    q_scale: Any
    kv: Any  # bytes
    kv_rope: Any
    kv_scale: Any  # one float32, or block scales as bytes
    qo_indptr: Any
    kv_indptr: Any
    kv_lens: Any
    kv_indices: Any
    sinks: Any
    out: Any
    lse: Any
    workspace: Any

    # The rest are grouped by when they are first read, since each 64 bytes miss the constant cache once.
    batch: Any
    heads: Any
    total_q: Any
    q_len: Any  # the mean, rounded down; exact without qo_indptr
    pages: Any  # in the cache
    indices_length: Any  # entries in a row of kv_indices
    # How to schedule a ragged batch if it turns out to be uniform. A length and quota of 0 mean no guess.
    uniform_kv_len: Any
    uniform_quota: Any
    uniform_pitch: Any  # units from the start of one sequence to the start of the next
    may_overflow: Any  # 1 if the shapes allow more units of work than an int32 counts, and 2 even at one tile a pass
    # For `divide`. A division by a run-time value would take a hundred cycles, each before the first load.
    by_uniform_pitch: Any
    by_pass_rows: Any  # block_m x m blocks
    by_programs: Any

    page_stride: Any  # these three in bytes
    scale_stride: Any
    token_stride: Any
    score_scale: Any  # sm_scale x log2(e) x the scales that were given as numbers
    indices_stride: Any
    by_heads: Any
    value_scale: Any  # the cache's scale, if it was given as a number
    # Flags, which would not repay a compilation of their own.
    causal: Any
    has_kv_scale: Any
    has_sinks: Any
    has_lse: Any  # -1 if that of a row with no keys is +inf
    q_rope_offset: Any

    # In elements. A query row starts at sequence x skip + token x stride + head x stride, counting tokens over the
    # batch.
    q_sequence_skip: Any
    q_token_stride: Any
    q_head_stride: Any
    q_rope_sequence_skip: Any
    q_rope_token_stride: Any
    q_rope_head_stride: Any
    has_q_scale: Any
    rope_token_stride: Any  # in bytes
    rope_page_stride: Any
    no_token_from: Any  # top-k: read as unsigned, this slot and all above it mean no token
