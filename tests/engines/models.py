"""The checkpoints that the engines serve, and what riffle8's own model makes of them."""

import functools
import shutil
import warnings
from pathlib import Path

import torch

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from riffle8.convert.scheme import SCHEMES
from tests.support import DEVICES, tiny_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A riffle is a shallow stretch of a river, where the water runs fast over stones and gravel. "
    "Many insects live there, because the broken surface lets in air, and trout wait below it "
    "to eat whatever the current carries down to them."
)
_EXPORTED = Path(__file__).parents[1] / "fixtures" / "checkpoints"
# Projections and ranks' shares all end inside a block of 128.
_SIZES = {
    "vocab_size": 256,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_attention_heads": 6,
    "head_dim": 32,
    "initializer_range": 0.05,
}
_TINY = {
    "llama": ("llama", {}),
    # It has a shared expert, and q, k and v have biases.
    "moe": (
        "qwen2_moe",
        {
            "moe_intermediate_size": 192,
            "shared_expert_intermediate_size": 320,
            "num_experts_per_tok": 3,
        },
    ),
    "bigcode": ("gpt_bigcode", {}),  # q, k and v are stored as one matrix
    "granite": ("granitemoe", {"num_local_experts": 4}),  # `convert` writes its experts as floats
    "deepseek": (
        "deepseek_v3",
        {
            **{"num_key_value_heads": 6, "q_lora_rank": 128, "kv_lora_rank": 512, "head_dim": 64},
            **{"moe_intermediate_size": 64, "n_routed_experts": 4, "num_experts_per_tok": 2},
            **{"first_k_dense_replace": 1, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1},
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 2.0,
                "original_max_position_embeddings": 300,
            },
        },
    ),
}


class Models:
    def __init__(self, root):
        self._root = root
        self._load = functools.cache(_load)

    def folder(self, name, scheme=None, seed=0):
        """scheme: converts it as `riffle8 convert` does."""
        target = self._root / f"{name}-{scheme}-{seed}"
        if target.exists():
            return target
        if scheme is not None:
            with warnings.catch_warnings(action="ignore"):  # of what other readers refuse
                convert(self.folder(name, None, seed), target, SCHEMES[scheme])
        elif name == "smollm2":
            from huggingface_hub import snapshot_download

            return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))
        elif name in _TINY:
            save_tiny(_TINY[name][0], target, seed, **_TINY[name][1])
        else:
            shutil.copytree(_EXPORTED / name, target, ignore=shutil.ignore_patterns("expected.*"))
        return target

    def loaded(self, folder, scheme="int8-rotated"):
        """riffle8's own model; with no scheme, the one in float32 that has no 8-bit layers."""
        return self._load(folder, scheme)

    def prompt(self, folder):
        if not (folder / "tokenizer.json").exists():
            return torch.randint(3, 256, (60,), generator=torch.Generator().manual_seed(0)).tolist()
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(folder)(TEXT).input_ids

    def error(self, engine, folder, scheme="int8-rotated", *, floats=None, tokens=4):
        """How far the engine's log-probabilities lie from riffle8's, in units of its own noise.

        That noise is the distance of riffle8's model from the checkpoint `floats` in float32.
        """
        prompt = self.prompt(folder)
        answer, found = engine.continue_prompt(prompt, tokens)
        ours = log_probabilities(self.loaded(folder, scheme), prompt + answer)
        exact = log_probabilities(self.loaded(floats or folder, None), prompt + answer)
        error, noise = (torch.tensor(found) - ours).norm(), (exact - ours).norm()
        print(f"error {error:.4f}, noise {noise:.4f}")
        return float(error / noise)


# Two roundings that are independent differ by the root of 2 times the noise of one.
WITHIN_NOISE = 1.7


def _load(folder, scheme):
    options = {"skip": ["*"], "dtype": torch.float32}
    if scheme is not None:
        options = {"scheme": scheme, "dtype": torch.bfloat16}
    with warnings.catch_warnings(action="ignore"):
        return r8.load(folder, device=DEVICES[-1], fuse=False, **options)


def save_tiny(family, folder, seed=0, **overrides):
    torch.manual_seed(seed)
    model = tiny_model(family, torch.bfloat16, **_SIZES | overrides)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:  # norms and biases begin as constants, which hide a mix-up
                parameter += 0.2 * torch.randn_like(parameter)
            elif "_proj" in name:  # and rows of one size would hide a misplaced scale
                parameter *= 0.5 + torch.rand_like(parameter[..., :1])
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def log_probabilities(model, tokens):
    """Of each token but the first."""
    ids = torch.tensor([tokens], device=model.device)
    tables = model(ids).logits[0, :-1].float().log_softmax(-1)
    return tables.gather(1, ids[0, 1:, None])[:, 0].cpu()


def merged_values(model):
    """The values of riffle8's own 8-bit weights, under an engine's names, as lists of parts."""
    merged = {}
    renames = {
        "experts.gate_up_proj": "experts.w13_weight",
        "experts.down_proj": "experts.w2_weight",
        **dict.fromkeys(("q_proj.", "k_proj.", "v_proj."), "qkv_proj."),
        **dict.fromkeys((".gate_proj.", ".up_proj."), ".gate_up_proj."),
    }
    for name, weight in model.named_parameters():
        if isinstance(weight, r8.PackedTensor):
            new = next((name.replace(a, b) for a, b in renames.items() if a in name), name)
            parts = weight.dequantize().cpu().chunk(2 if "w13" in new else 1, -2)
            merged.setdefault(new, []).extend(parts)
    return merged


def assert_holds_weights(shares, model):
    """shares: each rank's packed weights. Side by side, they are `model`'s to the bit."""
    expected = merged_values(model)
    assert all(each.keys() == expected.keys() for each in shares)
    for name, parts in expected.items():
        whole, ours = torch.cat(parts, -2), [each[name].dequantize() for each in shares]
        if ours[0].shape[-2] < whole.shape[-2]:
            sizes = [part.shape[-2] // len(shares) for part in parts]
            by_part = zip(*(each.split(sizes, -2) for each in ours), strict=True)
            found = torch.cat([piece for pieces in by_part for piece in pieces], -2)
        else:
            found = torch.cat(ours, -1 if ours[0].shape[-1] < whole.shape[-1] else 0)
        assert torch.equal(found, whole), name
