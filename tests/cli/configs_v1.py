"""The settings for each GPU and shape: TABLES[gpu][(batch, kv_len)] is one row. Edit it freely.

A table serves the GPUs that have its key as a word in their name, with 16 heads and one query token. Every other
call gets its row from a rule. A bad row is refused on import. The rows, with their defaults (more in docs/table.md):

    AiterPersistentRow(q_format="bf16", splits=None, fast_mode=True)    aiter, following a cached plan
    AiterSplitRow(splits=N)                                             aiter, non-persistent
    TritonRow(programs=N, tile=64, warps=4, stages=2, merge="last", math="16-bit")    our kernel, on any GPU
    HopperRow(programs=N, stages=2)                                     our kernel, with its H100 inner loop
    TorchRow()                                                          plain torch

Each also takes kv_format="fp8", "bf16" or, except for aiter, "mxfp4": the cache that it reads.
"""

from mixed_mla.rows import (  # noqa: F401 (every kind of row is at hand, used or not)
    AiterPersistentRow,
    AiterSplitRow,
    HopperRow,
    Row,
    TorchRow,
    TritonRow,
    check_tables,
)

TABLES: dict[str, dict[tuple[int, int], Row]] = {
    # Starting points, not yet measured. bf16 Q saves quantising it, which pays on short sequences.
    # To run a shape on our kernel instead of aiter, write TritonRow(programs=256) in its place: a program for each CU.
    # To switch every shape at once, pass `--backend triton` to `mixed-mla bundle`.
    "MI355X": {
        (4, 1024): AiterSplitRow(splits=16),
        (4, 8192): AiterSplitRow(splits=16),
        (32, 1024): AiterPersistentRow(q_format="bf16"),
        (32, 8192): AiterPersistentRow(q_format="fp8"),
        (64, 1024): AiterPersistentRow(q_format="bf16"),
        (64, 8192): AiterPersistentRow(q_format="fp8"),
        (256, 1024): AiterPersistentRow(q_format="bf16"),
        (256, 8192): AiterPersistentRow(q_format="fp8"),
    },
    # Chosen by `mixed-mla tune` on an H100 80GB HBM3.
    "H100": {
        (4, 1024): HopperRow(programs=64),
        (4, 8192): HopperRow(programs=128),
        (32, 1024): HopperRow(programs=128),
        (32, 8192): HopperRow(kv_format="fp8", programs=132),
        (64, 1024): HopperRow(programs=128),
        (64, 8192): HopperRow(kv_format="fp8", programs=128, stages=3),
        (256, 1024): HopperRow(programs=256),
        (256, 8192): HopperRow(kv_format="fp8", programs=128, stages=3),
    },
}

check_tables(TABLES)
