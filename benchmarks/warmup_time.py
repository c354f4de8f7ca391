"""Time `warmup` for 16 heads and an FP8 cache, from an empty Triton cache. It needs a GPU.

python -m benchmarks.warmup_time
"""

import os
import tempfile
import time

import mixed_mla


def main() -> None:
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        kv, scale = mixed_mla.allocate_cache(16, 64, "fp8", "cuda")
        start = time.monotonic()
        mixed_mla.warmup(kv, 16, kv_scale=scale)
        print(f"warmup: {time.monotonic() - start:.0f} s on {len(os.sched_getaffinity(0))} cores")


if __name__ == "__main__":
    main()
