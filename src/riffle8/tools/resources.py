"""What a compiled GPU kernel is made of: its instructions, registers and shared memory."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from riffle8.tools.main_loop import MainLoop, main_loop_of

_AMD_MATRIX = re.compile(r"^\s+(v_(?:mfma|wmma)_\w+)", re.MULTILINE)
_PTX_MATRIX = re.compile(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.:]+")


@dataclass(frozen=True)
class Resources:
    matrix_instructions: dict[str, int]  # how often each mnemonic stands in the code
    registers: int  # for each lane
    spilled_bytes: int  # from those registers to memory, for each lane
    spilled_scalar_registers: int  # AMD's, which go to lanes of a vector register and not to memory
    shared_bytes: int  # LDS, on AMD
    main_loop: MainLoop | None = None  # on AMD


def resources_of(binary: Any) -> Resources:
    """Of a kernel that Triton compiled, for either vendor."""
    shared = binary.metadata.shared
    if "amdgcn" in binary.asm:
        code = binary.asm["amdgcn"]
        return Resources(
            dict(Counter(_AMD_MATRIX.findall(code))),
            _number(r"\.vgpr_count: +", code),
            4 * _number(r"\.vgpr_spill_count: +", code),
            _number(r"\.sgpr_spill_count: +", code),
            shared,
            main_loop_of(code, binary.metadata.num_warps, binary.metadata.warp_size),
        )
    usage, instructions = _usage(binary.asm["cubin"]), _PTX_MATRIX.findall(binary.asm["ptx"])
    return Resources(
        dict(Counter(instructions)), _number("REG:", usage), _number("STACK:", usage), 0, shared
    )


def _usage(cubin: bytes) -> str:
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)


def _number(label: str, text: str) -> int:
    if (found := re.search(rf"{label}(\d+)", text)) is None:
        raise ValueError(f"the compiler's report has nothing that matches {label!r}")
    return int(found[1])
