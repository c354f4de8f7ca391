"""Serve a random model in vLLM, under CUDA graphs, and print a line of JSON: accuracy, and the time of a decode step.

python -m benchmarks.vllm_decode MIXED_MLA fp8
python -m benchmarks.vllm_decode FLASHMLA fp8
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from typing import Any

import torch

from benchmarks.random_model import VOCABULARY, random_model

# One process, which reaches nothing but loopback, and needs none of the optional kernel packages.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
CHECKED_LENGTHS = (3, 40, 63, 100, 135, 300, 511, 700) * 3  # of prompts: the short ones take the decode path
CHECKED_TOKENS = 64
TIMED_LENGTHS = tuple(range(8320, 24576, 256))  # 64 sequences, of 16,384 tokens on average


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend")
    parser.add_argument("kv_cache_dtype", choices=["auto", "fp8"])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--drafts", type=int, default=0, help="speculative tokens a step, from n-grams of the prompt")
    parser.add_argument("--no-timing", action="store_true", help="which needs up to 15 GB of cache")
    return parser.parse_args(words)


def start_engine(args: argparse.Namespace, folder: str) -> tuple[Any, Any]:
    """vLLM in bf16, and transformers' model with the same weights in float32."""
    os.environ.update(ENVIRONMENT | dict(os.environ))
    from vllm import LLM

    stock = random_model(layers=args.layers, heads=args.heads)
    for weight in stock.parameters():
        weight.data = weight.data.bfloat16().float()
    stock.save_pretrained(folder)
    slots = 32768 if args.no_timing else sum(TIMED_LENGTHS) + 1024 * len(TIMED_LENGTHS)
    drafting = {"method": "ngram", "num_speculative_tokens": args.drafts, "prompt_lookup_min": 1}
    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        dtype="bfloat16",
        attention_backend=args.backend,
        kv_cache_dtype=args.kv_cache_dtype,
        kv_cache_memory_bytes=slots * args.layers * 576 * (1 if args.kv_cache_dtype == "fp8" else 2),
        gpu_memory_utilization=0.05,  # only what must be free at the start, since the cache's size is given
        max_model_len=25600,
        max_num_seqs=64,
        distributed_executor_backend="uni",
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        speculative_config=drafting | {"prompt_lookup_max": 3} if args.drafts else None,
        disable_log_stats=not args.drafts,
    )
    return llm, stock.to("cuda" if torch.cuda.is_available() else "cpu")


def _requests(lengths: tuple[int, ...], tokens: int) -> tuple[list[dict[str, list[int]]], Any]:
    from vllm import SamplingParams

    generator = torch.Generator().manual_seed(0)
    prompts = [{"prompt_token_ids": torch.randint(1, VOCABULARY, (n,), generator=generator).tolist()} for n in lengths]
    return prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


@torch.no_grad()
def accuracy(llm: Any, stock: Any) -> dict[str, float]:
    """transformers reads what vLLM wrote. A token's shortfall is from the top logit, in standard deviations."""
    shortfalls = []
    for result in llm.generate(*_requests(CHECKED_LENGTHS, CHECKED_TOKENS), use_tqdm=False):
        tokens = torch.tensor([*result.prompt_token_ids, *result.outputs[0].token_ids], device=stock.device)
        logits = stock(tokens[None, :-1], use_cache=False).logits[0, -CHECKED_TOKENS:]
        shortfalls.append((logits.amax(1) - logits.gather(1, tokens[-CHECKED_TOKENS:, None])[:, 0]) / logits.std(1))
    shortfall = torch.cat(shortfalls)
    same = int((shortfall == 0).sum())
    return {"tokens": len(shortfall), "same_top_token": same, "worst_shortfall": round(float(shortfall.max()), 3)}


def accepted_drafts(llm: Any) -> int:
    return sum(each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens")


def prefill(engine: Any) -> None:
    """Step until all the timed sequences are decoding."""
    prompts, sampling = _requests(TIMED_LENGTHS, 900)
    for number, prompt in enumerate(prompts):
        engine.add_request(f"timed-{number}", prompt, sampling)
    while len(engine.step()) < len(prompts):
        if not engine.has_unfinished_requests():
            raise RuntimeError("the sequences never ran together, so the cache is too small")


def step_milliseconds(engine: Any, steps: int = 40) -> float:
    """Wall time, as the median of five runs of that many steps."""
    runs = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(steps):
            engine.step()
        runs.append((time.perf_counter() - start) / steps * 1e3)
    return round(statistics.median(runs), 3)


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        llm, stock = start_engine(args, folder)
        figures = accuracy(llm, stock)
        if args.drafts:
            figures["accepted_drafts"] = accepted_drafts(llm)
        if not args.no_timing:
            prefill(llm.llm_engine)
            figures["step_ms"] = step_milliseconds(llm.llm_engine)
    print(json.dumps(vars(args) | figures), flush=True)


if __name__ == "__main__":
    main()
