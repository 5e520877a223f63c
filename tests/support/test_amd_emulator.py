"""The emulator notices faults that are planted in real launches, and refuses what it cannot run."""

import re
from dataclasses import replace

import pytest
import torch

import riffle8 as r8
from tests.backends.test_cdna_linear import each_size, in_quadrants, linear, operands
from tests.support import E4M3, E4M3_FNUZ, assert_product
from tests.support.amd_emulator import MemoryFault, MissingWait, Race, Unsupported, emulate

pytest.importorskip("triton")

N, K = 80, 384


@pytest.fixture
def product(amd, m):
    """Operands that give the right result, until a test plants a fault."""
    x, w = operands(m, N, K)
    assert_product(linear(x, w), x, w)
    return x, w


def edited(launch, pattern, replacement):
    assembly, count = re.subn(pattern, replacement, launch.assembly)
    assert count
    return replace(launch, assembly=assembly)


@each_size
@pytest.mark.parametrize("fault", ["not shuffled", "shuffled for 32 x 32", "the other dialect"])
def test_wrong_weight_bytes_give_a_wrong_result(amd, product, fault):
    x, w = product
    foreign = E4M3 if amd.hardware.fnuz else E4M3_FNUZ
    wrong = {
        "not shuffled": lambda: w.codes,
        "shuffled for 32 x 32": lambda: r8.preshuffle(w, "mfma32").packed[:N],
        "the other dialect": lambda: r8.layouts.MFMA16.shuffle(w.codes.float().to(foreign)),
    }[fault]()
    right = w.clone()
    w.packed.view(torch.uint8).copy_(wrong.view(torch.uint8))
    y = linear(x, w)
    with pytest.raises(AssertionError):
        assert_product(y, x, right)


@each_size
@pytest.mark.parametrize("name", ["x_ptr", "w_ptr", "x_scale_ptr", "w_scale_ptr", "out_ptr"])
def test_an_access_past_a_tensor_faults(amd, product, name):
    launch = amd.launches[-1]
    shortened = replace(launch, arguments=launch.arguments | {name: launch.arguments[name][:-1]})
    with pytest.raises(MemoryFault, match=f"of {name}"):
        shortened.run()


@each_size
def test_an_access_past_lds_faults(amd, product):
    launch = amd.launches[-1]
    with pytest.raises(MemoryFault, match="of LDS"):
        replace(launch, lds_bytes=launch.lds_bytes - 4).run()


@each_size
@pytest.mark.parametrize(
    ("pattern", "replacement", "error"),
    [
        (r"vmcnt\((\d+)\)", lambda found: f"vmcnt({int(found[1]) + 1})", MissingWait),
        (r"lgkmcnt\(0\)", "vmcnt(63)", MissingWait),
        ("s_barrier", "s_nop 0", Race),
        ("s_endpgm", "s_sleep 1", Unsupported),
        (r"(v_mfma.*)", r"\1 abid:1", Unsupported),
        (r"(\tbuffer_load_dwordx4.*)", r"\1 lds", Unsupported),
        ("enable_private_segment 0", "enable_private_segment 1", Unsupported),
    ],
    ids=["vmcnt", "lgkmcnt", "barrier", "opcode", "modifier", "operands", "scratch"],
)
def test_a_fault_in_the_code_is_reported(amd, product, pattern, replacement, error):
    with pytest.raises(error):
        edited(amd.launches[-1], pattern, replacement).run()


@pytest.fixture(scope="module")
def into_lds():
    """A launch that loads straight into LDS, and whose waves take turns."""
    with emulate("gfx950", processors=1) as amd:
        x, w = operands(250, 243, 333)
        assert_product(in_quadrants(amd, x, w, torch.zeros(243), out_dtype=torch.float32), x, w)
        return amd.launches[-1]


@pytest.mark.releases
@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"vmcnt\(10\)", "vmcnt(11)", MissingWait, "the load into it"),
        # Each wave still waits for its own loads, but the others are now a whole stage behind.
        (r"(?s)(s_setprio 1.*?)s_barrier", r"\1s_nop 0", (MissingWait, Race), "LDS"),
        (r"(vmcnt\(12\).*\s+)s_barrier", r"\1s_nop 0", Race, "reads LDS that another writes"),
        (r"(buffer_load_dword)x4(.* lds)", r"\1x3\2", Unsupported, "this width into LDS"),
        (r"\w+ m0, .*", "s_mov_b32 m0, 0x20000", MemoryFault, "of LDS"),
    ],
    ids=["wait", "turns", "barrier", "width", "address"],
)
def test_a_fault_in_a_load_into_lds_is_reported(into_lds, pattern, replacement, error, message):
    with pytest.raises(error, match=message):
        edited(into_lds, pattern, replacement).run()
