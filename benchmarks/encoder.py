"""BERT-large's shape on a GPU, in 8 bits and in bf16, eager and compiled."""

import argparse
import copy
import functools

import torch
from timing import describe_gpu, print_kernels, wall_seconds
from transformers import BertConfig, BertModel

import riffle8 as r8

BERT_LARGE = BertConfig(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
)


def texts(batch: int, tokens: int, padded: bool) -> dict[str, torch.Tensor]:
    """As a tokenizer gives them. Padded texts are between half the length and all of it."""
    lengths = torch.linspace(tokens, tokens // 2 if padded else tokens, batch)
    mask = (torch.arange(tokens) < lengths[:, None]).long().cuda()
    ids = torch.randint_like(mask, 1000, 30000) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--profile", action="store_true", help="list FP8's kernels too")
    options = parser.parse_args()
    with torch.device("cuda"):
        plain = BertModel(BERT_LARGE).bfloat16().eval()
    models = {"bf16": plain}
    if not options.eager_only:
        models["bf16, compiled"] = torch.compile(plain, dynamic=False)
    models["bf16, fused"] = r8.quantize_model(copy.deepcopy(plain), "fp8", skip=["*"])
    for scheme in ("fp8", "int8-rotated"):
        models[scheme] = r8.quantize_model(copy.deepcopy(plain), scheme)

    print(f"{describe_gpu()}; milliseconds a call")
    print("Batch x tokens", *models, sep=" | ")
    for batch, tokens, padded in (
        (64, 256, False),
        (64, 256, True),
        (8, 128, True),
        (1, 64, False),
    ):
        inputs = texts(batch, tokens, padded)
        calls = {name: functools.partial(model, **inputs) for name, model in models.items()}
        cells = (f"{each * 1e3:.2f}" for each in wall_seconds(calls, calls=5, rounds=7).values())
        print(f"{batch} x {tokens}{', padded' * padded}", *cells, sep=" | ", flush=True)
        if options.profile:
            print_kernels(calls["fp8"], most=7)


if __name__ == "__main__":
    main()
