from types import SimpleNamespace

import pytest
import torch

import riffle8 as r8
from riffle8.hardware import capabilities_of
from tests.support import E4M3, E4M3_FNUZ


@pytest.mark.parametrize(
    ("names", "fp8"),
    [
        ("cpu sm_80 sm_86 gfx908 gfx90a gfx90a:xnack- gfx1100 gfx1151", None),
        ("sm_89 sm_90 sm_90a sm_100 sm_103 sm_120 gfx950 gfx1200 gfx1201", E4M3),
        ("gfx942 gfx942:sramecc+:xnack-", E4M3_FNUZ),
    ],
)
def test_each_architecture_has_its_dialect(names, fp8):
    for name in names.split():
        assert (r8.capabilities(name).fp8, r8.capabilities(name).int8) == (fp8, True), name


@pytest.mark.parametrize("name", ["gfx906", "sm_75"])  # Triton builds no INT8 product for a T4
def test_an_older_architecture_is_given_no_8_bit_instructions(name):
    unknown = r8.capabilities(name)
    assert (unknown.fp8, unknown.int8) == (None, False)


def test_a_name_that_is_no_architecture_is_refused():
    with pytest.raises(ValueError, match="unknown architecture 'h100'"):
        r8.capabilities("h100")


@pytest.mark.parametrize(("name", "units"), [("gfx1100", 96), ("gfx1201", 96), ("gfx942", 48)])
def test_a_radeons_compute_units_come_in_pairs(name, units, monkeypatch):
    card = SimpleNamespace(gcnArchName=name, multi_processor_count=48)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert capabilities_of.__wrapped__(torch.device("cuda", 0)).processors == units
