import pytest
import torch

import riffle8 as r8
from riffle8.hardware import capabilities_of
from riffle8.layouts import LAYOUTS
from tests.support import CDNA, E4M3, E4M3_FNUZ, assert_same_packed, packed_weight, same_bits

each_layout = pytest.mark.parametrize("name", LAYOUTS)


@each_layout
@pytest.mark.parametrize("shape", [(129, 200), (1, 1), (128, 256), (3, 33, 70), (0, 5), (5, 0)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_unshuffle_restores_every_byte(name, shape, dtype):
    codes, layout = torch.randint(1, 256, shape).to(dtype), LAYOUTS[name]
    packed = layout.shuffle(codes)
    assert packed.shape == layout.padded_shape(shape, dtype.itemsize)
    assert packed.count_nonzero() == codes.numel()
    assert torch.equal(layout.unshuffle(packed, shape), codes)


@pytest.mark.parametrize(
    ("name", "dtype", "offsets"),
    [
        ("mfma16", torch.int8, (16, 256, 2048, 3094)),
        ("mfma32", torch.int8, (16, 512, 256, 2326)),
        ("mfma16", torch.bfloat16, (8, 256, 2048, 3086)),
        ("hopper", torch.int8, (128, 16, 2048, 2246)),
        ("cpu", torch.int8, (4, 512, 64, 2246)),
        ("plain", torch.int8, (128, 16, 2048, 2246)),
    ],
)
def test_elements_land_at_the_documented_offsets(name, dtype, offsets):
    codes = torch.zeros(32, 128, dtype=dtype)
    for mark, position in enumerate([(1, 0), (0, 16), (16, 0), (17, 70)], 1):
        codes[position] = mark
    w = r8.from_codes(codes, 1.0, "tensor") if dtype == torch.int8 else codes
    assert r8.preshuffle(w, name).packed.flatten()[list(offsets)].tolist() == [1, 2, 3, 4]


@each_layout
def test_preshuffling_twice_changes_nothing(name, device):
    w = packed_weight(70, 200, device, layout=name)
    assert same_bits(r8.preshuffle(w, name).packed, w.packed)
    for other in LAYOUTS:
        assert_same_packed(r8.preshuffle(w, other), w)


@each_layout
def test_experts_are_shuffled_one_by_one(name):
    values = torch.randn(3, 40, 200)
    experts = r8.preshuffle(r8.quantize(values, E4M3, (32, 128)), name)
    for index, expert in enumerate(values):
        alone = r8.preshuffle(r8.quantize(expert, E4M3, (32, 128)), name)
        assert same_bits(experts.packed[index], alone.packed)
        assert torch.equal(experts.scale[index], alone.scale)


@each_layout
def test_from_codes_takes_shuffled_codes(name, device):
    w = packed_weight(70, 200, device, layout=name)
    for codes in (w.packed, w.packed.flatten()):
        again = r8.from_codes(codes, w.scale, "row", layout=name, shape=(70, 200))
        assert again.layout_name == name
        assert_same_packed(again, w)


def as_fetched_by_waves(codes, rows):
    """The order of hipBLASLt, Composable Kernel and AITER, as they define it: by who loads what.

    A wave's 64 lanes each load 16 bytes. Neighbouring lanes take the same bytes of `rows`
    neighbouring rows, and the next `rows` lanes the next bytes. Then comes the wave's next load.
    """
    data = codes.view(torch.uint8)
    return (
        torch.cat(
            [
                data[first + lane % rows, start + lane // rows * 16 :][:16]
                for first in range(0, len(data), rows)
                for start in range(0, data.shape[1], 1024 // rows)
                for lane in range(64)
            ]
        )
        .view(codes.dtype)
        .view(codes.shape)
    )


@pytest.mark.parametrize(("name", "rows"), [("mfma16", 16), ("mfma32", 32)])
@pytest.mark.parametrize("dtype", [torch.int8, E4M3_FNUZ, torch.bfloat16, torch.float16], ids=str)
def test_amds_libraries_have_the_same_bytes(name, rows, dtype):
    codes = torch.randn(96, 192).mul(30).to(dtype)
    scale, block = (torch.rand(96) + 1, "row") if dtype.itemsize == 1 else (None, "tensor")
    theirs = as_fetched_by_waves(codes, rows)
    ours = r8.preshuffle(codes if scale is None else r8.from_codes(codes, scale, block), name)
    assert same_bits(ours.packed, theirs)
    assert same_bits(r8.from_codes(theirs, scale, block, layout=name).codes, codes)


def test_from_codes_takes_a_k_that_aiter_left_unpadded():
    codes = torch.randint(-128, 128, (32, 96), dtype=torch.int8)
    theirs = codes.view(2, 16, 6, 16).transpose(1, 2).reshape(32, 96)
    w = r8.from_codes(theirs, 1.0, "tensor", layout="mfma16", shape=(32, 96))
    assert w.packed.shape == (32, 128)
    assert torch.equal(w.codes, codes)


def test_from_codes_clears_what_the_padding_held():
    nans = torch.full((16, 64), 0x7F, dtype=torch.uint8)
    nans[0, 0] = 0x38
    w = r8.from_codes(nans.view(E4M3), 1.0, "tensor", layout="mfma16", shape=(1, 1))
    assert w.packed.view(torch.uint8).count_nonzero() == 1


def test_auto_leaves_a_16_bit_weight_plain_where_no_kernel_gains(device):
    expected = "mfma16" if capabilities_of(torch.device(device)).arch in CDNA else "plain"
    values = torch.randn(20, 30, device=device, dtype=torch.bfloat16)
    w = r8.preshuffle(values)
    assert (w.layout_name, w.scale, w.inputs) == (expected, None, None)
    assert same_bits(w.codes, values)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: r8.preshuffle(torch.ones(4, 4)), TypeError, "16-bit float tensor"),
        (lambda: r8.preshuffle(torch.ones(4).half()), ValueError, r"\[N, K\]"),
        (lambda: r8.preshuffle(torch.ones(4, 4).half(), "nchw"), ValueError, "unknown layout"),
        (lambda: r8.from_codes(torch.ones(4, 4).byte(), 1.0, "tensor"), TypeError, "8-bit dtype"),
        (lambda: r8.from_codes(torch.ones(4, 4).char(), None, "tensor"), TypeError, "scale must"),
        (
            lambda: r8.from_codes(torch.ones(4, 4).char(), 1.0, "tensor", layout="mfma16"),
            ValueError,
            r"takes \(16, 64\) codes",
        ),
    ],
)
def test_bad_arguments_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
