"""Decoding a transformers model through the library.

from mixed_mla.integrations.transformers import enable
enable(model, kv_format="fp8")
model.generate(...)
"""

from mixed_mla.integrations.transformers.attention import enable

__all__ = ["enable"]
