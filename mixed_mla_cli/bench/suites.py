"""Which shapes each suite times, and in which forms of call."""

from typing import NamedTuple

from mixed_mla_cli.workloads import RANKED_SHAPES, Workload

SUITES = ("leaderboard", "serving", "sparse")
PLAIN = "decode_paged"
INPUT_FORMS = (
    *(PLAIN, "q_pair", "separate_rope", "q_3d", "page_list", "ragged_q"),
    *("float_scales", "sinks", "not_causal", "int64"),
)


class Group(NamedTuple):
    """Shapes that share a geomean."""

    name: str
    shapes: str  # as --shapes takes them
    forms: tuple[str, ...] = (PLAIN,)
    first_q_len: int | None = None  # the first sequence's query tokens, where they differ from the others'
    has_peers: bool = True


LEADERBOARD_GROUP = Group("leaderboard", RANKED_SHAPES)
SPARSE_GROUP = Group(
    "sparse",
    "2x32768 h128 q2, 64x32768 h128, 128x32768 h128 q2, 64x32768 h64, 8x32768, 64x32768, 64x32768 q2",
    ("decode_sparse",),
)
OWN_GROUP = Group("own", "")
SERVING_GROUPS = {
    group.name: group
    for group in (
        Group(  # up to 32 query rows
            "narrow",
            "1x4096, 1x32768, 8xnormal:2048, 8xnormal:8192, 32xnormal:2048, 64xnormal:4096, 256xnormal:2048 h8,"
            "64xnormal:4096 q2",
        ),
        Group(
            "wide",
            "64xnormal:4096 q4, 8xnormal:8192 h64, 128xnormal:4096 h64, 1x32768 h128, 32xnormal:4096 h128,"
            "128xnormal:4096 h128, 128xnormal:4096 h128 q2",
        ),
        # Shapes that no heuristic was fitted to.
        Group("untuned-narrow", "13xnormal:5000 h20, 150xnormal:1500 h20, 13xnormal:3000 h8 q3, 150xnormal:3000"),
        Group("untuned-wide", "13xnormal:5000 h96, 150xnormal:1500 h96, 150xnormal:3000 h20 q3, 13xnormal:3000 h96 q3"),
        Group("mixed", "64xnormal:4096", ("ragged_q", "ragged_q_no_hint"), first_q_len=8),
        Group("forms", "32xnormal:2048", INPUT_FORMS, has_peers=False),
    )
}
DEFAULT_SERVING_GROUPS = [name for name in SERVING_GROUPS if name != "forms"]  # each form may be a kernel to compile


class Case(NamedTuple):
    """One shape of a suite."""

    suite: str
    group: Group
    workload: Workload
    topk: int = 0  # in the sparse suite, the slots that each query token lists

    @property
    def q_lens(self) -> tuple[int, ...]:
        q_len, batch = self.workload.q_len, len(self.workload.kv_lens)
        return (self.group.first_q_len or q_len, *[q_len] * (batch - 1))

    @property
    def tokens_read(self) -> int:
        """Every token once, or in the sparse suite every listed one for each query."""
        if self.topk:
            return self.workload.q_len * sum(min(length, self.topk) for length in self.workload.kv_lens)
        return sum(self.workload.kv_lens)
