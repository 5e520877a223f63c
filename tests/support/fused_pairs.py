"""The same converted model twice: on riffle8's decoder and graphs, and on transformers' code."""

import copy

import torch

import riffle8 as r8
from riffle8.compat.torch_internals import TorchDispatchMode
from riffle8.models.fusion import fuse_model
from tests.support import tiny_model

WEIGHT_ONLY = "int8-weight-only"  # no input is rounded, so the two agree as float32 allows
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{name}_head_dim": 16 for name in ("key", "value")},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


def pair_of(plain, scheme=WEIGHT_ONLY, device="cpu", **options):
    """Its norms and biases become random."""
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) * 0.3
    if "static" in str(scheme) and "static=False" not in str(scheme):
        options["calibration"] = [torch.randint(2, 200, (2, 24))]
    r8.quantize_model(plain.to(device), scheme, fuse=False, **options)
    fused = copy.deepcopy(plain)
    fuse_model(fused)
    return fused, plain


def pair(family="llama", scheme=WEIGHT_ONLY, device="cpu", dtype=torch.float32, **changes):
    return pair_of(tiny_model(family, dtype, **changes), scheme, device)


def prompt(model, batch=1, length=7):
    return torch.randint(4, 200, (batch, length)).to(model.device)


def padded(model, batch=3, length=9):
    """Arguments for a batch whose first sequence is mostly padding, and whose last has none."""
    padding = torch.linspace(length * 2 // 3, 0, batch).long()
    mask = (torch.arange(length) >= padding[:, None]).long().to(model.device)
    return {"input_ids": prompt(model, batch, length), "attention_mask": mask}


def cache_of(output):
    return next(value for value in output.values() if hasattr(value, "layers"))


def generated(model, **options):
    torch.manual_seed(1)
    defaults = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**(defaults | {"do_sample": False, "eos_token_id": None} | options))


def assert_same_text(fused, plain, **options):
    actual, expected = generated(fused, **options), generated(plain, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)
    return actual, expected


class Calls(TorchDispatchMode):
    """Notes riffle8's operators."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "riffle8":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))
