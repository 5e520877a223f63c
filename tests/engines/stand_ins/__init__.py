"""What the engines' GPU wheels lack on a CPU. Nothing here imports riffle8."""

# As a distribution's `entry_points.txt`, by which vLLM finds these in each of its processes.
ENTRY_POINTS = """
[vllm.platform_plugins]
plain_torch = tests.engines.stand_ins:name_vllm_platform

[vllm.general_plugins]
plain_torch = tests.engines.stand_ins.vllm_cpu:install
"""


def name_vllm_platform():
    return "tests.engines.stand_ins.vllm_cpu.PlainTorchPlatform"
