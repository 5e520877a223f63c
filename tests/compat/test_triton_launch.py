"""The direct launch passes what Triton's own launcher would, or else gives way to it."""

import contextlib
from unittest import mock

import pytest
import torch

import riffle8 as r8
from riffle8.formats import FORMATS
from riffle8.problem import DequantizeProblem
from riffle8.tools.compile import default_builds

triton = pytest.importorskip("triton")
triton_launch = pytest.importorskip("riffle8.compat.triton_launch")
pytestmark = pytest.mark.releases

STREAM, DEVICE = 77, torch.device("cuda", 0)


def compiled(arch):
    hardware = r8.capabilities(arch)
    problem = DequantizeProblem(hardware, (1, 8), FORMATS[torch.int8], (1, 8), torch.float32)
    return default_builds([problem])[0].program.compile(hardware)


@pytest.fixture
def binary(monkeypatch):
    """A real one, as if it had been loaded onto a GPU."""
    binary = compiled("gfx942")
    driver = mock.Mock(**{"active.get_current_stream.return_value": STREAM})
    monkeypatch.setattr(triton.compiler.compiler, "driver", driver)
    monkeypatch.setattr(type(binary), "_init_handles", lambda self: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(triton_launch, "raw_cuda_queries", lambda: (lambda: 0, lambda _: STREAM))
    binary._run, binary.function = mock.Mock(), 12345
    return binary


@pytest.mark.filterwarnings("error")
def test_it_fits_this_triton(binary):
    triton_launch.direct_launch(binary, DEVICE)(9, 1, 2)
    binary[9, 1, 1](1, 2, None)
    ours, theirs = (each.args for each in binary._run.call_args_list)
    assert ours == (*theirs[:6], None, None, None, *theirs[9:])


def test_another_order_of_arguments_goes_through_tritons_launcher(binary, monkeypatch):
    def reordered(self, grid):
        return lambda *arguments, stream=STREAM: self.run(stream, *grid, self.function, *arguments)

    monkeypatch.setattr(type(binary), "__getitem__", reordered)
    with pytest.warns(UserWarning, match="direct launch does not fit Triton"):
        launch = triton_launch.direct_launch(binary, DEVICE)
    launch(9, 1, 2)
    binary._run.assert_called_once_with(STREAM, 9, 1, 1, 12345, 1, 2, None)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_multiply_adds_are_fused_whatever_tritons_default(arch, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert compiled(arch).metadata.enable_fp_fusion
