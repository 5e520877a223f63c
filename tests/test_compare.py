import math

import numpy as np
import pytest
import torch

import riffle8 as r8
from riffle8 import comparison
from tests.support import E4M3, E4M3_FNUZ, E5M2, FORMATS, numpy_type

NAN, INF = math.nan, math.inf


def all_bytes(dtype, device):
    return torch.arange(256, dtype=torch.uint8, device=device).view(dtype)


def decoded(dtype):
    return np.arange(256, dtype=np.uint8).view(numpy_type(dtype)).astype(np.float64)


def matches(a, b, tolerance=0.1):
    if not (math.isfinite(a) and math.isfinite(b)):
        return a == b or (math.isnan(a) and math.isnan(b))
    return abs(a - b) / (max(abs(a), abs(b)) + 1) <= tolerance


@pytest.mark.parametrize(
    ("a", "b", "ok"),
    [
        (NAN, NAN, True),
        (INF, INF, True),
        (-0.0, 0.0, True),
        (0.0, 0.1, True),
        (100.0, 110.0, True),
        (16.0, 18.0, False),
        (0.0, 0.12, False),
        (NAN, 0.0, False),
        (NAN, INF, False),
        (INF, -INF, False),
        (INF, 3e38, False),
        (3e38, -3e38, False),
    ],
)
def test_the_rule(device, a, b, ok):
    a, b = (torch.tensor([each], device=device) for each in (a, b))
    assert r8.compare(a, b).ok is r8.compare(b, a).ok is bool(r8.compare(a, b)) is ok


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
def test_each_side_is_decoded_in_its_own_format(device, first, second):
    wrong = [
        i
        for i, pair in enumerate(zip(decoded(first), decoded(second), strict=True))
        if not matches(*pair)
    ]
    found = r8.compare(all_bytes(first, device), all_bytes(second, device))
    assert found.mismatches == len(wrong)
    assert [each.position for each in found.first_mismatches] == [(i,) for i in wrong[:10]]
    assert found.ok == (first == second)


@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", FORMATS)
def test_every_code_equals_its_value_in_a_float_type(device, dtype, wide):
    values = torch.from_numpy(decoded(dtype)).to(wide)  # on the CPU, wherever the codes are
    found = r8.compare(all_bytes(dtype, device), values, tolerance=0)
    assert (found.ok, found.max_error, found.rms_error) == (True, 0.0, 0.0)


def test_the_errors_and_the_report_span_slabs(device, monkeypatch):
    monkeypatch.setattr(comparison, "_SLAB_ELEMENTS", 7)
    monkeypatch.setattr(comparison, "_GPU_SLAB_ELEMENTS", 7)
    expected = torch.full((5, 3, 4), 2.0, device=device).permute(1, 2, 0)
    actual = expected.clone()
    actual[:, :, 1] = 3.0
    actual[2, 3, 4] = 9.0
    found = r8.compare(actual, expected)
    assert (found.elements, found.mismatches) == (60, 13)
    assert found.max_error == pytest.approx(7 / 10)
    assert found.rms_error == pytest.approx(math.sqrt((12 + 49) / (60 * 4)))
    assert [each.position for each in found.first_mismatches] == [
        (i // 4, i % 4, 1) for i in range(10)
    ]
    assert str(found).splitlines()[2] == "  at [0, 1, 1]: 3, expected 2"
    assert r8.compare(actual, expected, tolerance=0.25).mismatches == 1


def test_small_values_pass_the_rule_and_show_in_the_rms_error():
    found = r8.compare(torch.zeros(8), torch.full((8,), 0.01))
    assert (found.ok, found.rms_error) == (True, pytest.approx(1.0))
    assert r8.compare(torch.full((8,), 0.01), torch.zeros(8)).rms_error == INF


def test_only_an_unmatched_nan_or_infinity_makes_the_errors_infinite():
    expected = torch.tensor([NAN, -INF, 4.0])
    assert r8.compare(torch.tensor([NAN, -INF, 5.0]), expected).rms_error == 0.25
    found = r8.compare(torch.tensor([1.0, -INF, 4.0]), expected)
    assert (found.mismatches, found.max_error, found.rms_error) == (1, INF, INF)


def test_a_packed_tensor_stands_for_its_values(device):
    x = torch.randn(40, 70, device=device, requires_grad=True)
    q = r8.quantize(x * 100, E4M3)
    other = r8.preshuffle(r8.to_dialect(q, E4M3_FNUZ), "mfma16")
    assert r8.compare(other.t(), q.t(), tolerance=0).ok
    assert 0.01 < r8.compare(q, x * 100).rms_error < 0.04
    assert not r8.compare(q.codes, other.codes).ok


def test_scalars_and_empty_tensors():
    assert r8.compare(torch.empty(0, 3), torch.empty(0, 3, dtype=E5M2)).ok
    assert r8.compare(torch.tensor(1.0), torch.tensor(2.0)).first_mismatches == (((), 1.0, 2.0),)


@pytest.mark.parametrize(
    ("actual", "tolerance", "error", "message"),
    [
        (torch.ones(1, 3), 0.1, ValueError, r"shape \(1, 3\), but expected has \(3,\)"),
        (torch.ones(3, dtype=torch.uint8), 0.1, TypeError, "what raw bytes mean"),
        ([1.0] * 3, 0.1, TypeError, "actual must be a tensor"),
        (torch.ones(3), -1, ValueError, "tolerance"),
        (torch.ones(3), NAN, ValueError, "tolerance"),
    ],
)
def test_bad_arguments(actual, tolerance, error, message):
    with pytest.raises(error, match=message):
        r8.compare(actual, torch.ones(3), tolerance=tolerance)
