"""What the tests share: the backends to run on, and answers worked out without riffle8."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.backends.cpu import core
from riffle8.hardware import capabilities_of
from riffle8.ops.definition import forget_plans

E4M3, E4M3_FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
E5M2, E5M2_FNUZ = torch.float8_e5m2, torch.float8_e5m2fnuz
FP8 = (E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ)
FORMATS = (*FP8, torch.int8)
QMAX = {E4M3: 448, E4M3_FNUZ: 224, E5M2: 57344, E5M2_FNUZ: 28672, torch.int8: 127}
LARGEST = {**QMAX, E4M3_FNUZ: 240, E5M2_FNUZ: 57344}
LAYOUTS = ("plain", "mfma16", "mfma32", "hopper", "cpu")
CDNA = ("gfx942", "gfx950")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    isa: str | None = None  # of the native core
    emulated: str | None = None  # the GPU that the CPU stands in for

    def __str__(self):
        return f"{self.backend}@{self.emulated or self.device}" + (
            f"-{self.isa}" if self.isa else ""
        )


def installed_cores():
    """Each instruction set of the native core that this processor can run."""
    return (
        {each.isa: each for each in core.load_cores(Path(core.__file__).parent)}
        if core.active()
        else {}
    )


@contextlib.contextmanager
def forgetting_plans():
    """Around a change to what the machine seems to be, which cached choices would outlive."""

    def forget():
        capabilities_of.cache_clear()
        forget_plans()

    forget()
    try:
        yield
    finally:
        forget()


@contextlib.contextmanager
def use_core(chosen):
    """Run on one `Core` or, given a reason, as if there were none."""
    with forgetting_plans(), mock.patch.object(core, "_installed", return_value=chosen):
        yield


def every_target():
    """A backend that fits the hardware but cannot be imported is listed, and fails its tests."""
    return [
        Target(backend.name, device, isa)
        for device in DEVICES
        for backend in BACKENDS.values()
        if backend.runs_on(capabilities_of(torch.device(device)))
        for isa in (None, *(installed_cores() if backend.name == "cpu" else ()))
    ]


def numpy_type(dtype):
    return np.int8 if dtype == torch.int8 else getattr(ml_dtypes, str(dtype).removeprefix("torch."))


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).cpu()


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits(a), bits(b))


def assert_equal(actual, expected):
    """Equal values, where NaN equals NaN."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_same_packed(actual, expected):
    assert (actual.shape, actual.block) == (expected.shape, expected.block)
    assert actual.rotation == expected.rotation
    assert same_bits(actual.codes, expected.codes)
    assert_equal(actual.scale, expected.scale)


def blocks_of(shape, block):
    """Each block's index in the grid of scales, and its slices."""
    grid = [-(-size // extent) for size, extent in zip(shape, block, strict=True)]
    for index in np.ndindex(*grid):
        yield index, tuple(slice(i * e, (i + 1) * e) for i, e in zip(index, block, strict=True))


def oracle_quantize(x, dtype, block, amax_limit=np.inf):
    """docs/numerics.md in NumPy and ml_dtypes, for finite x: the codes' bytes and the scales."""
    values, qmax = x.float().cpu().numpy(), np.float32(QMAX[dtype])
    codes = np.empty(values.shape, np.uint8)
    scales = np.empty([-(-s // e) for s, e in zip(values.shape, block, strict=True)], np.float32)
    for index, where in blocks_of(values.shape, block):
        amax = min(np.abs(values[where]).max(), np.float32(amax_limit))
        scales[index] = max(amax, np.float32(2.0**-96)) / qmax
        with np.errstate(over="ignore"):
            scaled = np.clip(values[where] / scales[index], -qmax, qmax)
        rounded = np.rint(scaled) if dtype == torch.int8 else scaled
        codes[where] = rounded.astype(numpy_type(dtype)).view(np.uint8)
    return torch.from_numpy(codes), torch.from_numpy(scales)


def exact_rotation(x):
    """In float64, by the matrix as docs/numerics.md defines it."""
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(64)] for row in range(64)]
    matrix, whole = x.new_tensor(signs, dtype=torch.float64) / 8, x.shape[-1] // 64 * 64
    runs = x[..., :whole].double().unflatten(-1, (whole // 64, 64)) @ matrix
    return torch.cat((runs.flatten(-2), x[..., whole:].double()), -1)


def exact_values(q):
    """A PackedTensor's values in float64, from its codes and scales alone."""
    scale = q.scale.double()
    for axis, extent in enumerate(q.block):
        scale = scale.index_select(axis, torch.arange(q.shape[axis], device=q.device) // extent)
    values = q.codes.float().double() * scale
    return exact_rotation(values) if q.rotation else values


def relative_error(actual, expected):
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-300)).item()


def assert_product(y, x, w, bias=None):
    """y is the product of x's and w's values, within the bound of docs/numerics.md."""
    x_values = exact_values(x) if isinstance(x, r8.PackedTensor) else x.double()
    w_values = exact_values(w)
    expected = x_values @ w_values.T + (0 if bias is None else bias.double())
    bound = 1e-6 if w.codes.dtype == torch.int8 and isinstance(x, r8.PackedTensor) else 1e-3
    bound += 0 if y.dtype.itemsize >= 4 else torch.finfo(y.dtype).eps / 2
    # A few sums that cancel have no small relative error, so the terms' size sets a floor.
    terms = (x_values.square() @ w_values.square().T).sqrt()
    size, error = torch.maximum(expected.abs(), terms), y.double() - expected
    assert y.shape == expected.shape
    assert error.norm() <= bound * (expected if y.numel() >= 64 else size).norm()
    assert (error.abs() <= 8 * bound * size + torch.finfo(y.dtype).tiny).all()


def kernels(x, w, bias=None, **options):
    """The names of the kernels that `r8.linear` runs."""
    return re.findall(r"^  runs (\S+)", r8.explain(x, w, bias, **options), re.MULTILINE)


def kernel_of(target, operation):
    """The name of the kernel that `target` should run, where all GPUs share one."""
    if target.backend in ("cpu", "reference"):
        return f"{'cpu' if target.isa else 'reference'}.{operation}"
    return f"gpu.{operation}"


def packed_weight(n, k, device="cpu", dtype="fp8", block="row", layout="auto", rotation=None):
    values = torch.randn(n, k, device=device) * torch.rand(n, 1, device=device).add(0.5)
    return r8.preshuffle(r8.quantize(values.bfloat16(), dtype, block, rotation=rotation), layout)


def tiny_model(family="llama", dtype=torch.float32, **overrides):
    """A two-layer transformers language model with random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 211,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 600,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
        "initializer_range": 0.1,
    }
    if family != "gpt2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    if "moe" in family:
        sizes |= {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
    config = AutoConfig.for_model(family, **(sizes | overrides))
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
