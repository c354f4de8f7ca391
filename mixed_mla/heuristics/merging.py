"""Who combines the partials of a split sequence."""

from mixed_mla.problem import Problem

_SHORT_RUN = 1024  # tokens a processor, up to which a second launch adds more than a twentieth to the time


def merge_for(problem: Problem, programs: int, few_partials: int) -> str:
    """The host cannot see a long sequence among short ones, whose many partials "last" would leave to one program.

    "wait" shares them out in the same launch, but is for NVIDIA alone. Elsewhere a second launch is taken wherever it
    costs little, and "last" only if the mean length is known to be short.
    `few_partials` is how many one program of this loop combines sooner than a second launch starts.
    """
    if problem.device.arch.startswith("sm"):
        return "wait"
    blocks = problem.shape.batch * -(-problem.query_rows // 16)
    if blocks * problem.shape.kv_len > _SHORT_RUN * problem.device.processors:
        return "launch"
    return "last" if problem.kv_layout == "ragged" and programs < (few_partials + 1) * blocks else "launch"
