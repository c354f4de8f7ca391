"""How many query rows a call has. This needs no Triton, so that the heuristics can use it."""

from mixed_mla.problem import Problem


def total_queries(problem: Problem) -> int:
    return problem.tensors.q.shape[:-2].numel()


def query_rows(problem: Problem) -> int:
    """Tokens x heads of a typical sequence.

    That is the mean, and not `max_q_len`: one sequence with many queries takes further passes, which costs far less
    than giving every other sequence as many rows.
    """
    return max(round(total_queries(problem) / max(problem.shape.batch, 1)), 1) * problem.shape.heads
