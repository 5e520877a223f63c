import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import riffle8 as r8
from riffle8.ops import dequantize as dequantize_ops
from riffle8.ops import quantize as quantize_ops
from tests.support import (
    E4M3,
    E4M3_FNUZ,
    FORMATS,
    FP8,
    LARGEST,
    QMAX,
    assert_equal,
    assert_same_packed,
    bits,
    numpy_type,
    oracle_quantize,
    same_bits,
)

each_format = pytest.mark.parametrize("dtype", FORMATS, ids=str)
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
NAN, INF = float("nan"), float("inf")


def all_values(dtype):
    return np.arange(256, dtype=np.uint8).view(numpy_type(dtype)).astype(np.float32)


def assert_matches_oracle(q, x, **options):
    codes, scale = oracle_quantize(x, q.codes.dtype, q.block, **options)
    assert torch.equal(q.scale.cpu(), scale)
    assert torch.equal(bits(q.codes), codes)


@pytest.fixture
def ran(monkeypatch):
    """The names of the kernels that are launched."""
    names = []

    def recording(plan):
        def recorded(*arguments):
            choice = plan(*arguments)
            names.append(choice.kernel)
            return choice

        return recorded

    for module, name in (
        (quantize_ops, "plan_quantize"),
        (quantize_ops, "plan_scale"),
        (dequantize_ops, "plan"),
    ):
        monkeypatch.setattr(module, name, recording(getattr(module, name)))
    return names


@each_format
@pytest.mark.parametrize(
    ("block", "suffix"),
    [
        ("row", ""),
        ((1, 128), ""),
        ("tensor", "_blocks"),
        ("column", "_blocks"),
        ((128, 128), "_blocks"),
    ],
    ids=str,
)
def test_each_of_the_usual_blocks_has_gpu_kernels_with_the_references_bits(
    target, ran, dtype, block, suffix
):
    x, rows = (
        torch.randn(300, 1100, device=target.device).bfloat16(),
        torch.tensor(290, device=target.device),
    )

    def results():
        generator = torch.Generator(target.device).manual_seed(0)
        limited = {"amax_limit": 3.0, "rows": rows}
        plain = r8.quantize(x, dtype, block)
        drawn = r8.quantize(x, dtype, block, rounding="stochastic", generator=generator, **limited)
        given = r8.quantize(x, dtype, block, scale=plain.scale / 2)
        scale = r8.compute_scale(x, dtype, block, **limited)
        return plain.codes, plain.scale, drawn.codes, given.codes, scale, plain.dequantize(x.dtype)

    actual = results()
    if target.backend in ("gpu", "hopper"):
        quantizers = [f"gpu.quantize{suffix}"] * 2 + ["gpu.quantize"]
        assert ran == [*quantizers, f"gpu.compute_scale{suffix}", "gpu.dequantize"]
    with r8.use_backend("reference"):
        assert list(map(same_bits, actual, results())) == [True] * 6


@each_format
def test_all_256_codes_decode_as_ml_dtypes_does(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)
    values = r8.from_codes(codes, 1.0, "tensor").dequantize()
    assert_equal(values, torch.from_numpy(all_values(dtype)))


@each_format
def test_every_code_and_every_midpoint_rounds_as_ml_dtypes_does(target, dtype):
    values = np.sort(all_values(dtype)[np.abs(all_values(dtype)) <= LARGEST[dtype]])
    middles = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, middles, np.nextafter(middles, -INF), np.nextafter(middles, INF)])
    expected = (np.rint(x) if dtype == torch.int8 else x).astype(numpy_type(dtype)).view(np.uint8)
    q = r8.quantize(torch.from_numpy(x).to(target.device), dtype, "tensor", scale=1.0)
    assert torch.equal(bits(q.codes), torch.from_numpy(expected))


@each_format
def test_division_is_exact_beside_every_midpoint(target, dtype):
    """A multiplication by the reciprocal gets some of these wrong."""
    values = torch.from_numpy(all_values(dtype))
    values = values[values.abs() <= QMAX[dtype]].unique()
    scale = torch.rand(2048, 1).add(1) * 2.0 ** torch.randint(-140, 110, (2048, 1))
    middles = (values[1:] + values[:-1]) / 2 * scale
    x = torch.cat([middles, middles.nextafter(middles * 2), middles.nextafter(middles * 0)], 1)
    scaled = np.clip(x.numpy() / scale.numpy(), -LARGEST[dtype], LARGEST[dtype])
    expected = (np.rint(scaled) if dtype == torch.int8 else scaled).astype(numpy_type(dtype))
    q = r8.quantize(x.to(target.device), dtype, "row", scale=scale)
    assert torch.equal(bits(q.codes), torch.from_numpy(expected.view(np.uint8)))


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (E4M3, [17, 19, 1.0625, 256, 288, 1000, -INF], [16, 20, 1, 256, 288, 448, -448]),
        (E4M3_FNUZ, [128, 224, -0.0, -1e-9, 1000, INF, NAN], [128, 224, 0, 0, 240, 240, NAN]),
        (torch.int8, [0.5, 1.5, 2.5, -0.6, 127.6, -1000, NAN], [0, 2, 2, -1, 127, -127, 0]),
        (torch.float8_e5m2, [INF, -INF, NAN, 1e9, 0, 5, 7], [57344, -57344, NAN, 57344, 0, 5, 7]),
    ],
    ids=str,
)
def test_ties_and_saturation_with_a_given_scale(target, dtype, values, expected):
    q = r8.quantize(torch.tensor(values, device=target.device), dtype, "tensor", scale=1.0)
    assert_equal(q.dequantize(), torch.tensor(expected, dtype=torch.float32))


@st.composite
def strided_tensors(draw):
    shape = draw(st.lists(st.integers(1, 9), max_size=2)) + [draw(st.integers(1, 300))]  # noqa: RUF005
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    order = draw(st.permutations(range(len(shape))))
    step, offset = draw(st.integers(1, 2)), draw(st.integers(0, 1))
    base = torch.randn([shape[axis] * step + offset for axis in order], generator=generator)
    dtype = draw(st.sampled_from(FLOATS))
    exponent = draw(st.sampled_from([0, -12, 10] if dtype == torch.float16 else [0, -110, 120]))
    return (base * 2.0**exponent).to(dtype), np.argsort(order).tolist(), step, offset


@each_format
@given(layout=strided_tensors(), data=st.data())
def test_any_shape_stride_and_block_gives_the_oracles_bits(target, dtype, layout, data):
    base, order, step, offset = layout
    x = base.to(target.device)[(slice(offset, None, step),) * base.dim()].permute(order)
    extents = st.lists(st.sampled_from([1, 2, 3, 32, 128]), min_size=1, max_size=x.dim())
    block = data.draw(st.sampled_from(["row", "tensor", "column"]) | extents.map(tuple))
    q = r8.quantize(x, dtype, block)
    assert (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
    assert_matches_oracle(q, x)
    assert torch.equal(r8.compute_scale(x, dtype, block), q.scale)
    if x.dtype != torch.float16:
        assert_same_packed(r8.quantize(x, dtype, block, scale=q.scale), q)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)
@pytest.mark.parametrize("columns", [4096, 14336, 16385, 34816])
def test_long_rows(target, dtype, columns):
    x = torch.randn(3, columns, device=target.device).bfloat16()
    x[1, -1] = 50
    assert_matches_oracle(r8.quantize(x, dtype), x)


def test_blocks_at_the_edge_are_partial(target):
    x = torch.randn(576, 2048, device=target.device)
    q = r8.quantize(x, E4M3, (128, 128))
    assert q.scale.shape == (5, 16)
    assert_matches_oracle(q, x)


@each_format
def test_a_zero_row_gets_zero_codes_and_a_finite_scale(target, dtype):
    x = torch.randn(3, 13, device=target.device)
    x[1] = 0
    q = r8.quantize(x, dtype)
    assert not bits(q.codes)[1].any()
    assert q.scale[1].item() == np.float32(2.0**-96) / np.float32(QMAX[dtype])


@each_format
@pytest.mark.parametrize("poison", [NAN, INF, -INF])
@pytest.mark.parametrize("block", [(1, 200), (1, 64), (2, 64)])
def test_nan_and_infinity_spoil_their_own_block_alone(target, dtype, poison, block):
    x = torch.randn(4, 200, device=target.device)
    expected = r8.quantize(x, dtype, block).dequantize()
    x[1, 70] = poison
    columns = slice(0, 200) if block[1] == 200 else slice(64, 128)
    expected[slice(0, 2) if block[0] == 2 else 1, columns] = NAN
    q = r8.quantize(x, dtype, block)
    assert_equal(q.dequantize(), expected)
    with r8.use_backend("reference"):
        assert_same_packed(q, r8.quantize(x.cpu(), dtype, block))


@each_format
def test_amax_limit_saturates_outliers_but_keeps_nan(target, dtype):
    x = torch.randn(4, 200, device=target.device)
    x[0, 0], x[1, 0], x[2] = 100, -INF, x[2] / 10
    assert_matches_oracle(r8.quantize(x, dtype, amax_limit=2.5), x, amax_limit=2.5)
    x[3, 5] = NAN
    assert r8.quantize(x, dtype, amax_limit=2.5).dequantize()[3].isnan().all()


@pytest.mark.parametrize("block", ["row", "tensor", "column", (1, 64)])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_invalid_rows_take_no_part_and_become_zeros(target, block, as_tensor):
    x = torch.randn(2, 3, 200, device=target.device)
    expected = x.clone()
    x[1, 1:], expected[1, 1:] = NAN, 0
    rows = torch.tensor([4], device=target.device, dtype=torch.int32) if as_tensor else 4
    assert_matches_oracle(r8.quantize(x, E4M3, block, rows=rows), expected)


@pytest.mark.parametrize(("ocp", "fnuz"), [FP8[:2], FP8[2:]], ids=str)
def test_both_dialects_get_the_same_values(target, ocp, fnuz):
    x = torch.randn(8, 200, device=target.device)
    assert torch.equal(r8.quantize(x, ocp).dequantize(), r8.quantize(x, fnuz).dequantize())


@each_format
def test_stochastic_rounding_is_unbiased_and_repeats(target, dtype):
    grid = torch.from_numpy(all_values(dtype))
    grid = grid[grid.abs() <= QMAX[dtype]].unique()
    chosen = torch.tensor([0, len(grid) // 2 + 1, -30])  # the lowest, a subnormal, a normal
    lower, upper = grid[chosen], grid[chosen + 1]
    x = (lower + 0.25 * (upper - lower)).repeat(20000, 1).to(target.device)

    def draw(seed):
        generator = torch.Generator(target.device).manual_seed(seed)
        return r8.quantize(x, dtype, "tensor", scale=1, rounding="stochastic", generator=generator)

    values = draw(1).dequantize().cpu()
    assert ((values == lower) | (values == upper)).all()
    assert ((values == upper).float().mean(0) - 0.25).abs().max() < 0.015  # five deviations
    assert same_bits(draw(1).codes, draw(1).codes)
    assert not same_bits(draw(1).codes, draw(2).codes)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (2, 0, 3)])
@pytest.mark.parametrize("block", ["row", "tensor", (4, 4)])
def test_empty_tensors(target, shape, block):
    q = r8.quantize(torch.empty(shape, device=target.device), "fp8", block)
    assert q.dequantize().shape == shape
    assert q.scale.shape == tuple(
        -(-size // extent) for size, extent in zip(shape, q.block, strict=True)
    )


def test_a_given_scale_is_copied_and_may_omit_dimensions_of_one():
    scale = torch.tensor([1.0, 2.0, 4.0], dtype=torch.bfloat16)
    q = r8.quantize(torch.full((3, 3), 8.0), "int8", "row", scale=scale)
    scale.zero_()
    assert q.codes[:, 0].tolist() == [8, 4, 2]
    assert q.scale.tolist() == [[1], [2], [4]]


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    x = torch.ones(65536, 34816, dtype=torch.bfloat16, device="cuda")
    x[-1].normal_()
    q = r8.quantize(x, E4M3)
    codes, scale = oracle_quantize(x[-1:], E4M3, (1, 34816))
    assert torch.equal(bits(q.codes[-1:]), codes)
    assert torch.equal(q.scale[-1:].cpu(), scale)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(4, 4).int()}, TypeError, "x's dtype"),
        ({"x": torch.ones(())}, ValueError, "at least one dimension"),
        ({"dtype": "int4"}, ValueError, "dtype must be 'fp8', 'int8'"),
        ({"dtype": torch.float16}, ValueError, "dtype must be"),
        ({"block": "rows"}, ValueError, "block must be"),
        ({"block": (0, 4)}, ValueError, "positive integers"),
        ({"block": (1, 1, 4)}, ValueError, "more dimensions"),
        ({"scale": 1.0}, ValueError, "for a single scale, pass block='tensor'"),
        ({"scale": torch.ones(8)}, ValueError, r"must have shape \(4, 1\)"),
        ({"scale": torch.ones(4).int()}, TypeError, "float tensor"),
        ({"scale": torch.tensor([1, 1, 0.0, 1])}, ValueError, "positive and finite"),
        ({"scale": NAN, "block": "tensor"}, ValueError, "positive and finite"),
        ({"scale": 1e-60, "block": "tensor"}, ValueError, "positive and finite"),
        ({"scale": torch.ones(4), "amax_limit": 1}, ValueError, "cannot go with a given"),
        ({"amax_limit": torch.ones((), device="meta")}, TypeError, "amax_limit must be a number"),
        ({"amax_limit": -1}, ValueError, "amax_limit must be positive"),
        ({"rows": 5}, ValueError, "between 0 and x's 4 rows"),
        ({"rows": 1.5}, TypeError, "rows must be an int"),
        ({"rounding": "up"}, ValueError, "rounding must be"),
    ],
)
def test_bad_arguments_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        r8.quantize(**{"x": torch.ones(4, 8), **options})
