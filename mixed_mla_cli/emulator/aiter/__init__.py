"""aiter's MLA decode from a checkout that was never built.

Its attention kernels are the checkout's code objects, and `aiter.mla` is the checkout's own. What would need HIP to
compile (the launcher, the planners, the reducer and the quantisers) is modelled, for 16 heads and one query token.
"""
