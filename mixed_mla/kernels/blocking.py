"""How a sequence's query rows are divided among programs."""

from mixed_mla.problem import Shape


def block_rows_of(shape: Shape) -> int:
    """Query rows (tokens x heads) that one Triton program attends for."""
    return 16 if shape.heads * shape.q_len <= 16 else 32


def m_blocks_of(shape: Shape) -> int:
    """Programs that read a tile side by side. With more rows than eight hold, the sequence is read again."""
    return min(max(-(-shape.heads * shape.q_len // block_rows_of(shape)), 1), 8)
