"""A vLLM platform for a CPU without vLLM's compiled code, which compiles models as a GPU does."""

import os

from vllm.platforms.cpu import CpuPlatform

from tests.engines.stand_ins import vllm_operators


class PlainTorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # for the sampler's helpers, which take long to compile

    @classmethod
    def get_compile_backend(cls):
        return "inductor"

    @classmethod
    def import_kernels(cls):
        vllm_operators.install()

    @classmethod
    def get_device_communicator_cls(cls):
        module = "vllm.distributed.device_communicators.base_device_communicator"
        return f"{module}.DeviceCommunicatorBase"

    @classmethod
    def check_and_update_config(cls, config):
        from vllm.config import CompilationMode

        compilation = config.compilation_config
        mode, wraps = compilation.mode, compilation.ir_enable_torch_wrap
        super().check_and_update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # which spares each worker the imports
        compilation.custom_ops = ["none"]
        if mode == CompilationMode.VLLM_COMPILE:  # which the CPU's own platform turns off
            compilation.mode, compilation.ir_enable_torch_wrap = mode, wraps
            compilation.compile_sizes = []

    @classmethod
    def get_default_ir_op_priority(cls, config):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])


def install():
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.model_executor.models import registry
    from vllm.v1.worker.block_table import BlockTable

    BlockTable.compute_slot_mapping = vllm_operators.find_slots  # a Triton kernel
    FixFunctionalizationPass.__call__ = lambda *_: None  # it looks up compiled operators by name
    registry._run_in_subprocess = lambda inspect_model: inspect_model()  # spares the imports
