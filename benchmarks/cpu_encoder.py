"""all-MiniLM-L6-v2 on a CPU, in turns with float32 and with ONNX Runtime's INT8.

It needs `pip install onnxruntime`. The INT8 model is Xenova/all-MiniLM-L6-v2's, from the Hub.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.tools.text import default_text

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHAPES = (1, 16), (1, 128), (16, 128)
TURN_SECONDS = 0.5

Encode = Callable[[dict[str, Tensor]], Any]  # to the last hidden states


def onnx_encoder(threads: int) -> Encode:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {name: x.numpy() for name, x in inputs.items()})[0]


def torch_encoder(model: Any) -> Encode:
    return lambda inputs: model(**inputs).last_hidden_state


def inputs_of(tokens: Tensor, batch: int, length: int) -> dict[str, Tensor]:
    """Runs of the text, each between the marks that start and end it."""
    ids = tokens[torch.arange(batch * length) % len(tokens)].view(batch, length)
    ids[:, 0], ids[:, -1] = tokens[0], tokens[-1]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": 0 * ids}


def turn(encode: Encode, inputs: dict[str, Tensor]) -> list[float]:
    time.sleep(0.2)  # the last contender's threads spin for a while
    times: list[float] = []
    while sum(times) < TURN_SECONDS or len(times) < 2:
        start = time.perf_counter()
        encode(inputs)
        times.append(time.perf_counter() - start)
    return times


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tokens = AutoTokenizer.from_pretrained(MODEL)(default_text(), return_tensors="pt").input_ids[0]
    encoders = {
        "transformers, float32": torch_encoder(AutoModel.from_pretrained(MODEL, dtype="float32")),
        "ONNX Runtime, INT8": onnx_encoder(options.threads),
        "riffle8, default": torch_encoder(r8.load(MODEL)),
        "riffle8, int8-rotated": torch_encoder(r8.load(MODEL, "int8-rotated")),
    }

    times: dict[str, dict[tuple, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for shape in SHAPES:
            for name, encode in encoders.items():
                times[name][shape] += turn(encode, inputs_of(tokens, *shape))
    passages = inputs_of(tokens, 64, 32)
    embeddings = [torch.as_tensor(each(passages)).float().mean(1) for each in encoders.values()]

    versions = f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"
    print(f"{versions}, core {core.active()}, {options.threads} threads")
    titles = (f"{batch} x {length}" for batch, length in SHAPES)
    print("Milliseconds, the median call", *titles, "Cosine to float32", sep=" | ")
    for (name, found), embedding in zip(times.items(), embeddings, strict=True):
        cosine = torch.cosine_similarity(embedding, embeddings[0]).mean()
        cells = (f"{statistics.median(each) * 1e3:.2f}" for each in found.values())
        print(name, *cells, f"{cosine:.4f}", sep=" | ")
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
