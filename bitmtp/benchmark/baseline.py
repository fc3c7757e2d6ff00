"""Transformers at a model's shape, in bfloat16 with a static cache, which it compiles on a GPU."""

import warnings
from statistics import median
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, StaticCache

from bitmtp.benchmark.steps import Workload
from bitmtp.models.architecture import Architecture

WARM_UPS = 2  # one compiles, and one records CUDA Graphs


def time_transformers(architecture: Architecture, device: torch.device, workload: Workload) -> tuple[float, float]:
    """Median seconds of a step and of a prompt's prefill, through `generate`, with random weights."""
    with device:
        network = AutoModelForCausalLM.from_config(architecture.family_config(), dtype=torch.bfloat16).eval()
    network.generation_config.eos_token_id = None
    prompts, sampling = torch.tensor(workload.prompts(architecture), device=device), workload.sampling
    options = {"do_sample": True, **sampling.model_dump(), "top_k": sampling.top_k or 0} if sampling.temperature else {}
    cache = StaticCache(network.config, max_cache_len=workload.context + workload.new_tokens)

    def seconds(steps: int) -> float:
        cache.reset()
        start = perf_counter()
        network.generate(prompts, past_key_values=cache, max_new_tokens=1 + steps, **options).cpu()
        return perf_counter() - start

    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # Transformers 5.17 has no other name for it
    rounds = [(seconds(0), seconds(workload.new_tokens)) for _ in range(WARM_UPS + workload.repeats)][WARM_UPS:]
    prefill, whole = map(median, zip(*rounds, strict=True))
    return (whole - prefill) / workload.new_tokens, prefill / workload.batch_size
