"""riffle8 against vLLM's own FP8, inside vLLM, for Llama-3-8B's shape. Needs a GPU.

Each contender is an engine in a process of its own, with the same random weights, under vLLM's
torch.compile and CUDA graphs. All start together, and are then timed in turns. With `--check`, two
layers' log-probabilities are compared with those of riffle8's own model instead.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

BASELINE = "vllm-fp8"
CONTENDERS = {
    BASELINE: ("fp8", {}),
    "fp8": ("riffle8", {"scheme": "fp8"}),
    "int8-rotated": ("riffle8", {"scheme": "int8-rotated"}),
    "fp8-unfused": ("riffle8", {"scheme": "fp8", "fuse": False}),
    "vllm-bf16": (None, {}),
}
LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
}
DECODING = [(1, 128), (32, 128), (128, 600)]  # sequences, and their mean length while timed
FEW, MANY, PREFILL_TOKENS = 16, 144, 4096
WITHIN_NOISE = 1.7  # independent roundings differ by the root of 2 times the noise of one
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def random_weights(config: Any, device: str) -> Iterator[tuple[str, Any]]:
    """vLLM's own dummies are so small that inputs round to zero, which flatters a GPU's clock."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    generator = torch.Generator(device).manual_seed(0)
    for name, like in shapes.items():
        values = torch.ones(like.shape, dtype=torch.bfloat16, device=device)
        yield name, values if like.dim() == 1 else values.normal_(0, 0.02, generator=generator)


def start_engine(name: str, folder: str, attention: str | None, cache_bytes: int) -> Any:
    from vllm import LLM
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.platforms import current_platform

    import riffle8_plugins

    @register_model_loader("random")
    class RandomLoader(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            pass

        def load_weights(self, model: Any, model_config: Any) -> None:
            model.load_weights(random_weights(model_config.hf_config, current_platform.device_type))

    riffle8_plugins.register_with_vllm()  # in case riffle8 is on the path, but not installed
    method, settings = CONTENDERS[name]
    batches = [batch for batch, _ in DECODING]
    return LLM(
        folder,
        quantization=method,
        additional_config={"riffle8": settings},
        load_format="random",
        skip_tokenizer_init=True,
        attention_backend=attention,
        enable_prefix_caching=False,
        max_model_len=PREFILL_TOKENS + 128,
        max_num_seqs=max(batches),
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=cache_bytes,
        gpu_memory_utilization=0.05,  # only checked against what is free, given the line above
        compilation_config={"cudagraph_capture_sizes": batches},
    )


def milliseconds(engine: Any, batch: int, length: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    vocabulary, chance = range(engine.model_config.get_vocab_size()), random.Random(0)
    prompts = [{"prompt_token_ids": chance.choices(vocabulary, k=length)} for _ in range(batch)]
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    answers = engine.generate(prompts, greedy, use_tqdm=False)
    elapsed = time.perf_counter() - start
    if any(len(each.outputs[0].token_ids) != new_tokens for each in answers):
        raise RuntimeError("an answer ended early")
    return elapsed * 1e3


def cases() -> dict[str, Callable[[Any], float]]:
    def step(batch: int, mean_length: int) -> Callable[[Any], float]:
        """The difference of two runs leaves out the prompt."""
        sizes = batch, mean_length - (FEW + MANY) // 2
        return lambda engine: (
            (milliseconds(engine, *sizes, MANY) - milliseconds(engine, *sizes, FEW)) / (MANY - FEW)
        )

    def prefill(engine: Any) -> float:
        return statistics.median(milliseconds(engine, 1, PREFILL_TOKENS, 1) for _ in range(3))

    steps = {f"batch {batch} at {length}": step(batch, length) for batch, length in DECODING}
    return steps | {f"prefill of {PREFILL_TOKENS}": prefill}


def distance_from_own_model(engine: Any, scheme: str) -> tuple[float, float]:
    """Of the engine's likeliest tokens at each step; and of bf16, which is quantization's noise."""
    import torch
    from transformers import AutoModelForCausalLM
    from vllm import SamplingParams

    import riffle8 as r8

    config, chance = engine.model_config.hf_config, random.Random(0)
    options = SamplingParams(
        temperature=0, max_tokens=16, ignore_eos=True, logprobs=20, detokenize=False
    )
    answers = []
    for batch, _ in DECODING:
        prompts = [chance.choices(range(config.vocab_size), k=48) for _ in range(batch)]
        inputs = [{"prompt_token_ids": each} for each in prompts]
        answers.append(engine.generate(inputs, options, use_tqdm=False)[-1])
    texts = [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in answers]
    steps = [[list(top.items())[:20] for top in each.outputs[0].logprobs] for each in answers]
    tokens = torch.tensor([[[token for token, _ in top] for top in each] for each in steps])
    found = torch.tensor([[[value.logprob for _, value in top] for top in each] for each in steps])

    def log_probabilities(model: Any) -> Any:
        logits = model(torch.tensor(texts, device="cuda")).logits[:, -options.max_tokens - 1 : -1]
        return logits.float().log_softmax(-1).cpu().gather(-1, tokens)

    with torch.no_grad():
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.load_state_dict(dict(random_weights(config, "cuda")))
        exact = log_probabilities(model)
        own = log_probabilities(r8.quantize_model(model, scheme))
    error, noise = (float((each - own).square().mean().sqrt()) for each in (found, exact))
    return error, noise


def contend(pipe: Connection, name: str, folder: str, *options: Any) -> None:
    """Says what it runs once it has started, then times each case that it is sent."""
    os.environ["VLLM_CACHE_ROOT"] = str(Path(folder, name))
    os.dup2(2, 1)  # vLLM logs to standard output
    engine = start_engine(name, folder, *options)
    config = engine.llm_engine.vllm_config.compilation_config
    (method,) = engine.apply_model(lambda model: model.model.layers[0].mlp.down_proj.quant_method)
    pipe.send(f"{type(method).__name__}, {config.mode.name}, graphs {config.cudagraph_mode.name}")
    while (case := pipe.recv()) != "check":
        pipe.send(cases()[case](engine))
    pipe.send(distance_from_own_model(engine, CONTENDERS[name][1]["scheme"]))


def check(pipes: dict[str, Connection]) -> None:
    for name, pipe in pipes.items():
        pipe.send("check")
        error, noise = pipe.recv()
        print(f"{name}: {error:.4f} from riffle8's own model, which is {noise:.4f} from bf16")
        if not error < WITHIN_NOISE * noise:
            sys.exit("that is more than quantization explains")


def compare(pipes: dict[str, Connection], rounds: int) -> None:
    def ask(name: str, case: str) -> float:
        pipes[name].send(case)
        return pipes[name].recv()

    for case in cases():
        _warm_up, *timed = [{name: ask(name, case) for name in pipes} for _ in range(rounds + 1)]
        baseline = statistics.median(each[BASELINE] for each in timed)
        for name in pipes:
            times = [each[name] for each in timed]
            median = statistics.median(times)
            print(
                f"{case}, {name}: {median:.2f} ms ({min(times):.2f} to {max(times):.2f}), "
                f"{baseline / median:.3f}x {BASELINE}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    others = [name for name in CONTENDERS if name != BASELINE]
    parser.add_argument(
        "--against", nargs="+", choices=others, default=others[:2], help="each takes about 22 GB"
    )
    parser.add_argument("--attention", help="vLLM's backend, such as TRITON_ATTN or FLASH_ATTN")
    parser.add_argument("--check", action="store_true", help="compare results, and time nothing")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(_ENVIRONMENT)
    layers, names = 32, [BASELINE, *options.against]
    if options.check:
        layers, names = 2, [name for name in names if CONTENDERS[name][0] == "riffle8"]
    cache_bytes = layers * 352 * 2**20  # for 128 sequences of 704 tokens

    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder:
        config = LLAMA_3_8B | {"num_hidden_layers": layers}
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            for name in names:
                pipes[name], theirs = context.Pipe()
                arguments = theirs, name, folder, options.attention, cache_bytes
                context.Process(target=contend, args=arguments).start()
                theirs.close()
            for name, pipe in pipes.items():
                print(f"{name}: {pipe.recv()}", flush=True)
            if options.check:
                check(pipes)
            else:
                compare(pipes, options.rounds)
        except (EOFError, ConnectionError):
            sys.exit("an engine has failed; its log is above")
        finally:
            for engine in multiprocessing.active_children():
                engine.kill()
                engine.join()


if __name__ == "__main__":
    main()
