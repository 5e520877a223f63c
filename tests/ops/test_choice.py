from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.backends.cpu import core
from riffle8.ops.definition import forget_plans
from tests.support import assert_product, kernels, packed_weight
from tests.support.child_python import run_python


def test_explain_names_the_kernel_and_why_not_the_others():
    w = r8.preshuffle(torch.ones(4, 8).half())
    text = r8.explain(torch.ones(200, 8).half(), w)
    assert "M=200 N=4 K=8" in text
    assert f"runs {'cpu.linear_16bit' if core.active() else 'reference.linear'}" in text
    assert "not cpu.linear_widening: takes 8-bit weights" in text


def test_use_backend_holds_for_its_block_and_thread_alone():
    x, w = torch.ones(2, 8), packed_weight(4, 8)
    with r8.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert kernels(x, w)[-1] == "reference.linear"
        assert pool.submit(kernels, x, w).result()[-1].startswith("cpu.")
    assert kernels(x, w)[-1].startswith("cpu.")


def test_a_backend_that_cannot_run_is_an_error():
    with pytest.raises(ValueError, match="unknown backend 'cuda'"), r8.use_backend("cuda"):
        pass
    with pytest.raises(ValueError, match="needs an sm_90 GPU"), r8.use_backend("hopper"):
        r8.quantize(torch.ones(2, 8))


def test_a_kernel_that_fails_to_build_gives_way_visibly(monkeypatch, request):
    def fail(*arguments):
        raise RuntimeError("no compiler")

    request.addfinalizer(forget_plans)
    x, w = r8.quantize(torch.randn(3, 21)), packed_weight(23, 21)
    for kernel in BACKENDS["cpu"].kernels:
        monkeypatch.setattr(kernel, "prepare", fail)
    with pytest.warns(UserWarning, match="could not build cpu"):
        assert_product(r8.linear(x, w), x, w)
    assert "could not be built (RuntimeError: no compiler)" in r8.explain(x, w)


def test_importing_riffle8_imports_neither_triton_nor_transformers():
    program = "import sys, riffle8; print({'triton', 'transformers'} & set(sys.modules))"
    assert run_python("-c", program).stdout.strip() == "set()"


def test_everything_works_without_triton(device):
    output = run_python(
        "-c",
        "import sys; sys.modules['triton'] = None\n"
        "import torch, riffle8 as r8\n"
        "from riffle8.backends import BACKENDS\n"
        f"x = torch.ones(2, 8, device='{device}')\n"
        "print(r8.linear(x, r8.preshuffle(r8.quantize(x))).round().tolist())\n"
        "print(BACKENDS['gpu'].unavailable(r8.capabilities('sm_90')))",
    ).stdout
    assert output.startswith("[[8.0, 8.0], [8.0, 8.0]]\ncannot be imported (ModuleNotFoundError")


def test_plain_triton_loads_without_gluon():
    pytest.importorskip("triton")
    output = run_python(
        "-c",
        "import sys, riffle8 as r8\n"
        "from riffle8.backends import BACKENDS\n"
        "sys.modules['triton.experimental.gluon.language.nvidia.hopper'] = None\n"
        "print([BACKENDS[name].unavailable(r8.capabilities('sm_90')) is None"
        " for name in ('hopper', 'gpu')])",
    ).stdout
    assert output.strip() == "[False, True]"
