import pytest
import torch

import riffle8 as r8
from riffle8.convert import default_scheme
from riffle8.hardware import ARCHITECTURES


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm_75", "sm_103"])
def test_it_is_rotated_int8_unless_only_fp8_is_fast(arch, monkeypatch):
    monkeypatch.setattr(default_scheme, "capabilities_of", lambda _: r8.capabilities(arch))
    expected = "fp8" if arch == "sm_103" else "int8-rotated"
    assert default_scheme.default_scheme(torch.device("cpu")) == expected
