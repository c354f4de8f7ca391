"""A vLLM attention backend, chosen with `--attention-backend MIXED_MLA`.

vLLM calls `register` in each of its processes. That only adds the name: the backend is imported once it is chosen.
"""

from typing import Any

NAME = "MIXED_MLA"


def register() -> Any:
    """Returns the backend's member of AttentionBackendEnum, or None if this vLLM is too old to take a new one."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        add_member = AttentionBackendEnum.register
    except (AttributeError, ImportError):  # raising would stop vLLM for those who never chose us
        return None
    if NAME not in AttentionBackendEnum.__members__:
        member = add_member(NAME, f"{__name__}.backend.MixedMLABackend")
        # A spawned engine unpickles its config before it loads plugins, so unpickling has to register the name.
        member.__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]
