"""Tokens a second in an offline engine of vLLM for the CPU, on one attention back end.

It runs one thread and counts that thread's processor time, so other programs disturb it little.

Usage: python bench/vllm_engine.py RAPT|CPU_ATTN [--dtype float32]
"""

import argparse
import os
import time

MODEL = "HuggingFaceTB/SmolLM2-135M"
# Sequences, and tokens in each prompt.
SHAPES = ((8, 128), (4, 1024), (1, 6144))
NEW_TOKENS = 32
REPEATS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()

    # vLLM reads these as it loads.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(VLLM_TARGET_DEVICE="cpu", OMP_NUM_THREADS="1")
    from vllm import LLM, SamplingParams

    engine = LLM(
        MODEL,
        attention_backend=arguments.backend,
        dtype=arguments.dtype,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_num_batched_tokens=max(sequences * length for sequences, length in SHAPES),
        kv_cache_memory_bytes=2**30,
    ).llm_engine
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)

    def seconds_of_steps(sequences: int, length: int) -> list[float]:
        """The first step takes every prompt, and each other one a token of every sequence."""
        for b in range(sequences):
            engine.add_request(str(b), {"prompt_token_ids": list(range(b, b + length))}, sampling)
        seconds = []
        for _ in range(NEW_TOKENS):
            start = time.thread_time()
            engine.step()
            seconds.append(time.thread_time() - start)
        assert not engine.has_unfinished_requests()
        return seconds

    print("| Sequences | Prompt | Prefill, tokens/s | Decoding, tokens/s |\n|---|---|---|---|")
    for sequences, length in SHAPES:
        runs = [seconds_of_steps(sequences, length) for _ in range(REPEATS)]
        prefill = sequences * length / min(run[0] for run in runs)
        decoding = sequences / min(min(run[1:]) for run in runs)
        print(f"| {sequences} | {length:,} | {prefill:,.0f} | {decoding:.1f} |", flush=True)


if __name__ == "__main__":
    main()
