"""MLA decode for bf16, FP8 and MXFP4 caches."""
