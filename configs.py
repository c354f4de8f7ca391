"""The settings for each GPU and shape: TABLES[gpu][(batch, kv_len)] is one row. Edit it freely.

A table serves the GPUs that have its key as a word in their name, with 16 heads and one query token. Every other
call gets its row from a heuristic. A bad row is refused on import. The rows and their defaults (see docs/table.md):

    AiterPersistentRow(q_format="bf16", splits=None, fast_mode=True)    aiter, following a cached plan
    AiterSplitRow(splits=N)                                             aiter, non-persistent
    TritonRow(programs=N, tile=64, warps=4, stages=2, merge="last", math="16-bit")    our kernel, on any GPU
    HopperRow(programs=N, stages=2)                                     our kernel, with its H100 inner loop
    CDNA4Row(programs=N, merge="last")                                  our kernel, with its MI355X inner loop
    TorchRow()                                                          plain torch

Each also takes kv_format="fp8", "bf16" (not CDNA4Row) or "mxfp4" (not aiter): the cache that it reads.
"""

from mixed_mla.rows import (  # noqa: F401 (every kind of row is at hand, used or not)
    AiterPersistentRow,
    AiterSplitRow,
    CDNA4Row,
    HopperRow,
    Row,
    TorchRow,
    TritonRow,
    check_tables,
)

TABLES: dict[str, dict[tuple[int, int], Row]] = {
    # Chosen from instruction counts, and not yet timed: see docs/mi355x.md. The numbers are tokens on the busiest CU.
    # To run a shape on our kernel instead of aiter, write CDNA4Row(programs=256) in its place, with merge="launch"
    # below batch 64. To switch every shape at once, pass `--backend triton` to `mixed-mla bundle`.
    "MI355X": {
        # On few tokens, bf16 Q saves more in launches than its slower kernel costs.
        (4, 1024): AiterPersistentRow(),  # 32; the other planner would use 20 CUs
        (4, 8192): AiterPersistentRow(),  # 144, against 208
        (32, 1024): AiterPersistentRow(),  # 160, against 208
        (64, 1024): AiterPersistentRow(fast_mode=False),  # 256, against 320
        # On more, only the kernel for FP8 Q keeps up with memory.
        (32, 8192): AiterPersistentRow(q_format="fp8", fast_mode=False),  # 1,024, against 1,056
        (64, 8192): AiterPersistentRow(q_format="fp8", fast_mode=False),  # 2,048, against 2,112
        (256, 1024): AiterPersistentRow(q_format="fp8", fast_mode=False),  # a sequence, with either planner
        (256, 8192): AiterPersistentRow(q_format="fp8", fast_mode=False),
    },
    # The fastest of those timed on an H100 80GB HBM3.
    "H100": {
        (4, 1024): HopperRow(programs=64),
        (4, 8192): HopperRow(programs=128),
        (32, 1024): HopperRow(programs=128),
        (32, 8192): HopperRow(programs=128),
        (64, 1024): HopperRow(programs=128),
        (64, 8192): HopperRow(programs=128),
        (256, 1024): HopperRow(programs=256),
        (256, 8192): HopperRow(programs=128, stages=3),
    },
}

check_tables(TABLES)
