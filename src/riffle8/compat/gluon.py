"""The Gluon names that differ between Triton releases."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _first(module: object, *names: str) -> Any:
    for name in names:
        if hasattr(module, name):
            return getattr(module, name)
    raise ImportError(f"this Triton's Gluon has none of {', '.join(names)}")


barrier = _first(gl, "barrier", "thread_barrier")
copy_to_shared = _first(async_copy, "async_load", "async_copy_global_to_shared")
tma_load = _first(tma, "async_load", "async_copy_global_to_shared")
tma_store = _first(tma, "async_store", "async_copy_shared_to_global")


@gl._core.builtin
def reinterpret(memory: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """The same shared memory as another tensor. The method lost its underscore in Triton 3.9."""
    method = _first(memory, "reinterpret", "_reinterpret")
    return method(dtype, shape, layout, _semantic=_semantic)


@gl._core.builtin
def amd_wave_index(_semantic: Any = None) -> Any:
    """Which wave of its program this is, as a scalar. Gluon has none that differs between waves."""

    def intrinsic(name: str, *operands: Any) -> Any:
        i32 = gl.int32.to_ir(_semantic.builder)
        return _semantic.builder.create_extern_elementwise("", "", name, operands, i32, True)

    thread = intrinsic("llvm.amdgcn.readfirstlane.i32", intrinsic("llvm.amdgcn.workitem.id.x"))
    return _semantic.floordiv(gl.tensor(thread, gl.int32), 64)
