import pytest
import torch

import riffle8 as r8
from tests.support import (
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    assert_equal,
    bits,
    packed_weight,
    relative_error,
)

each_pair = pytest.mark.parametrize(
    ("ocp", "fnuz"), [(E4M3, E4M3_FNUZ), (E5M2, E5M2_FNUZ)], ids=str
)


def every_byte(dtype, block, device):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(dtype).view(256, 1)
    scale = torch.full((256 if block == "row" else 1,), 0.75)
    return r8.from_codes(codes, scale, block)


@each_pair
def test_ocp_to_fnuz_keeps_the_bytes_and_doubles_the_scales(device, ocp, fnuz):
    q = every_byte(ocp, "tensor", device)
    converted, values = r8.to_dialect(q, fnuz), q.dequantize().cpu()
    assert converted.scale.item() == 1.5
    assert_equal(converted.dequantize(), values.masked_fill(values.isinf(), float("nan")))
    ordinary = values.isfinite() & (values != 0)
    assert torch.equal(bits(converted.codes)[ordinary], bits(q.codes)[ordinary])


@each_pair
def test_fnuz_to_ocp_is_exact_for_every_byte(device, ocp, fnuz):
    q = every_byte(fnuz, "row", device)
    assert_equal(r8.to_dialect(q, ocp).dequantize(), q.dequantize())


def test_a_block_too_large_for_ocp_keeps_its_scale(device):
    values = torch.tensor([[240, 1.0, 2.0**-10], [224, 1.0, 2.0**-10]], device=device)
    converted = r8.to_dialect(r8.from_codes(values.to(E4M3_FNUZ), torch.ones(2), "row"), E4M3)
    assert converted.scale.tolist() == [[1.0], [0.5]]
    assert converted.dequantize().tolist() == [[240, 1, 0], [224, 1, 2.0**-10]]


def test_a_static_input_scale_changes_with_its_weight(target):
    w = r8.to_dialect(packed_weight(40, 128, target.device), E4M3)
    w = w.with_inputs(r8.InputRule(scale=2.0**-8))
    converted = r8.to_dialect(w, E4M3_FNUZ)
    assert (converted.inputs.scale, converted.layout_name) == (2.0**-7, w.layout_name)
    x = torch.randn(5, 128, device=target.device)  # beyond 1.75 it saturates, in both alike
    assert relative_error(r8.linear(x, converted), r8.linear(x, w)) < 1e-3


@pytest.mark.parametrize(("source", "wanted"), [(E4M3, E5M2), (torch.int8, E4M3), (E4M3, "int8")])
def test_another_format_is_no_dialect(source, wanted):
    with pytest.raises(ValueError, match="is not a dialect of"):
        r8.to_dialect(r8.quantize(torch.ones(2, 2), source), wanted)
