"""Running an older NVIDIA GPU's builds on a newer one, whose driver compiles their PTX."""

from riffle8 import hardware

OLDER_GPUS = ("sm_80", "sm_86", "sm_89")


def run_as(arch):
    """For the rest of the process, riffle8 takes the GPU for `arch`, with its own count of SMs."""
    from riffle8.backends.gpu import cuda_launch
    from riffle8.backends.gpu.program import Program

    real, older = hardware.capabilities(), hardware.ARCHITECTURES[arch]
    if real.vendor != "nvidia" or int(real.arch[3:]) < int(arch[3:]):
        raise ValueError(f"only a newer NVIDIA GPU can run as {arch}, and this is {real.arch}")
    build, load, sources = Program.compile, cuda_launch.load_kernel, {}

    def compile_and_keep_ptx(program, target):
        binary = build(program, target)
        if target.arch == arch:
            assert f".target {arch}" in binary.asm["ptx"]
            sources[binary.kernel] = binary.asm["ptx"].encode()
        return binary

    def load_ptx(cubin, name, shared_bytes, device):
        assert shared_bytes <= older.shared_memory, f"{name} would not fit {arch}"
        return load(sources[cubin], name, shared_bytes, device)

    Program.compile, cuda_launch.load_kernel = compile_and_keep_ptx, load_ptx
    # Only riffle8 is told. torch's own kernels, and Inductor's, stay the real GPU's.
    named = hardware.capabilities
    hardware.capabilities = lambda name=None: older if name == real.arch else named(name)
    hardware.capabilities_of.cache_clear()
