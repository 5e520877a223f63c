"""A model of Qwen3-30B-A3B's shape from end to end, in bf16 and in 8 bits. Needs a GPU.

bf16 runs under the same captured graph, once with each of transformers' two ways to run experts,
and the faster one counts. Each figure is the wall time of whole calls, reading the prompt included.
"""

import argparse
import copy
import logging
from typing import Any

import torch
from generate import print_step_profile, speeds, tokens
from timing import describe_gpu
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import riffle8 as r8

PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 16, 128, 4096


def random_model(layers: int) -> Any:
    config = Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        pad_token_id=0,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def on_the_same_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def running_experts_by(model: Any, implementation: str) -> Any:
    # Under another name, or `generate` would exchange one implementation for the other.
    alias = f"always_{implementation}"
    ALL_EXPERTS_FUNCTIONS.register(alias, ALL_EXPERTS_FUNCTIONS[implementation])
    variant = on_the_same_weights(model)
    variant.config._experts_implementation_internal = alias
    return variant


class RefuseUncaptured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if "uncaptured" in record.getMessage():
            raise RuntimeError(f"such a step is not timed: {record.getMessage()}")


def report(title: str, results: dict[str, float]) -> None:
    best = max(speed for name, speed in results.items() if name.startswith("bf16"))
    for name, speed in results.items():
        print(
            f"{title}, {name}: {speed:.1f} tokens/s, {speed / best:.2f}x the best bf16", flush=True
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=24, help="of 48; each takes 1.9 GB")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--compile", action="store_true", help="also bf16 under torch.compile")
    options = parser.parse_args()
    logging.getLogger("riffle8").addHandler(RefuseUncaptured())
    logging.getLogger("riffle8").setLevel(logging.INFO)
    bf16 = random_model(options.layers)
    models = {
        "fp8": r8.quantize_model(on_the_same_weights(bf16), "fp8"),
        "bf16, grouped_mm": running_experts_by(bf16, "grouped_mm"),
    }
    print(f"{describe_gpu()}; {options.layers} layers", flush=True)

    def decode(model: Any, prompt: torch.Tensor) -> object:
        if model is bf16:  # transformers compiles a model that has a static cache
            return model.generate(prompt, max_new_tokens=NEW_TOKENS, cache_implementation="static")
        return r8.generate(model, prompt, max_new_tokens=NEW_TOKENS)

    for batch in options.batch:
        contenders, prompt = dict(models), tokens(batch, PROMPT_TOKENS)
        if batch == 1:  # batched_mm copies an expert for each token, so it cannot win with more
            contenders["bf16, batched_mm"] = running_experts_by(bf16, "batched_mm")
            contenders |= {"bf16, compiled": bf16} if options.compile else {}
        for each in contenders.values():  # the first call compiles and captures
            decode(each, prompt)
        results = speeds(contenders, lambda each, x=prompt: decode(each, x), batch * NEW_TOKENS)
        report(f"Decoding, batch {batch}", results)
    long = tokens(1, PREFILL_TOKENS)
    results = speeds(models, lambda each: each(long, logits_to_keep=1), PREFILL_TOKENS)
    report(f"Prefill of {PREFILL_TOKENS} tokens", results)
    print_step_profile(models["fp8"], 1)


if __name__ == "__main__":
    main()
