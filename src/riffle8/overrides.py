"""What torch's own functions and operators do with a PackedTensor.

Products run `linear`. A few operators keep the tensor packed. Other writes and views raise, and
every other read sees the dequantized values. A model's own `forward` may also view and write.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.compat.callers import (
    is_called_by_accelerate,
    is_in_forward,
    is_in_tracer,
    is_merging_adapter,
    is_offloading,
)
from riffle8.compat.torch_internals import (
    before_taking_memory,
    can_exchange_data,
    schema_of,
    tree_map_only,
    without_subclass_overrides,
)
from riffle8.formats import FLOAT_DTYPES, FORMATS, HALF_DTYPES
from riffle8.functional import multiply
from riffle8.lent_values import run_on_values, store_own_write
from riffle8.offloading import carried, pinned
from riffle8.ops.quantize import quantize
from riffle8.ops.storage import TENSOR_FIELDS, Storage, plain_storage
from riffle8.tensor import PackedTensor, ViewOrWriteError, can_orient, oriented, storage_of, view_of

aten = torch.ops.aten

_OPERATORS: dict[Any, Callable] = {}


def _function(*functions: Any) -> Callable[[Callable], Callable]:
    """Registers a handler above autograd. It may return NotImplemented to leave a call to torch."""
    return lambda handler: _register(PackedTensor._functions, functions, handler)


def _operator(*operators: Any) -> Callable[[Callable], Callable]:
    """Registers a handler below autograd, where torch's own code arrives too."""
    return lambda handler: _register(_OPERATORS, operators, handler)


def _register(table: dict, keys: Sequence, handler: Callable) -> Callable:
    table.update(dict.fromkeys(keys, handler))
    return handler


def _dispatch(operator: Any, args: Sequence, kwargs: dict) -> Any:
    if operator in _OPERATORS:
        result = _OPERATORS[operator](*args, **kwargs)
        if result is not NotImplemented:
            return result
    # Under inference_mode, composite operators such as `to` and `reshape` arrive whole.
    result = operator.decompose(*args, **kwargs)
    if result is not NotImplemented:
        return result

    for position, parameter in enumerate(schema_of(operator).arguments):
        value = args[position] if position < len(args) else kwargs.get(parameter.name)
        values = value if isinstance(value, (list, tuple)) else [value]
        if parameter.alias_info is not None and any(isinstance(v, PackedTensor) for v in values):
            action = "write to" if parameter.alias_info.is_write else "take a view of"
            raise ViewOrWriteError(f"{operator} would {action}")
    args, kwargs = tree_map_only(PackedTensor, _values, (args, kwargs))
    return operator(*args, **kwargs)


def _values(tensor: Tensor) -> Tensor:
    return tensor.dequantize(tensor.dtype) if isinstance(tensor, PackedTensor) else tensor


PackedTensor._dispatch = staticmethod(_dispatch)
PackedTensor._run_on_values = staticmethod(run_on_values)


# Products


def _is_weight(w: object, transpose: bool = True) -> bool:
    """Whether `linear` takes it, or its transpose, which is what most of torch's products ask."""
    return isinstance(w, PackedTensor) and len(w._stored_shape) == 2 and can_orient(w, transpose)


@_function(F.linear)
@_operator(aten.linear.default)
def _linear(input: Tensor, weight: PackedTensor, bias: Tensor | None = None) -> Any:
    if not _is_weight(weight, transpose=False):
        return NotImplemented
    return multiply(input, oriented(weight), bias)


@_function(torch.matmul, Tensor.matmul)
@_operator(aten.matmul.default)
def _matmul(input: Tensor, other: PackedTensor, **options: Any) -> Any:
    if not _is_weight(other) or options:
        return NotImplemented
    return multiply(input, oriented(other, transpose=True), None)


@_function(Tensor.__matmul__)
def _at(left: Tensor, right: PackedTensor) -> Any:
    """torch's own `@` would swallow the refusal of a view, which sends a call to the values."""
    if _is_weight(right):
        return _matmul(left, right)
    return _values(left) @ _values(right)


_function(Tensor.__rmatmul__)(lambda right, left: _at(left, right))


@_function(torch.mm, Tensor.mm)
def _mm(input: Tensor, mat2: PackedTensor, **options: Any) -> Any:
    return _matmul(input, mat2, **options) if input.dim() == 2 else NotImplemented


@_function(torch.addmm, Tensor.addmm)
def _addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: PackedTensor,
    beta: float = 1,
    alpha: float = 1,
    **options: Any,
) -> Any:
    if not _is_weight(mat2) or mat1.dim() != 2 or options:
        return NotImplemented
    weight = oriented(mat2, transpose=True)
    if beta == 1 and alpha == 1 and input.shape == weight.shape[:1]:
        return multiply(mat1, weight, input)
    y = multiply(mat1, weight, None, torch.float32) * alpha
    return (y + beta * input.expand_as(y).float() if beta else y).to(mat1.dtype)


# Autograd's own backward multiplies by the weight the other way round. Leaving that to the
# dequantized values keeps gradients from being quantized as if they were inputs.
@_operator(aten.mm.default)
def _mm_operator(input: Tensor, mat2: PackedTensor) -> Any:
    return _mm(input, mat2) if _is_weight(mat2) and mat2._transposed else NotImplemented


@_operator(aten.addmm.default)
def _addmm_operator(input: Tensor, mat1: Tensor, mat2: PackedTensor, **factors: float) -> Any:
    if not (_is_weight(mat2) and mat2._transposed):
        return NotImplemented
    return _addmm(input, mat1, mat2, **factors)


# Views and copies


@_operator(aten.detach.default, aten.alias.default)
def _alias(q: PackedTensor) -> PackedTensor:
    return view_of(q)


@_operator(aten.t.default)
def _t(q: PackedTensor) -> Any:
    return _transpose(q, 0, -1) if q.dim() <= 2 else NotImplemented


@_operator(aten.transpose.int)
def _transpose(q: PackedTensor, first: int, second: int) -> Any:
    order = list(range(q.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(q, order)


@_operator(aten.permute.default)
def _permute(q: PackedTensor, dims: Sequence[int]) -> Any:
    order, unchanged = [axis % q.dim() for axis in dims], list(range(q.dim()))
    if order not in (unchanged, unchanged[:-2] + unchanged[:-3:-1]):
        return NotImplemented
    return view_of(q, transpose=order != unchanged)


@_operator(aten._to_copy.default, aten.clone.default)
def _copy(
    q: PackedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    non_blocking: bool = False,
    **_: Any,
) -> Any:
    dtype = dtype or q.dtype
    if dtype not in FLOAT_DTYPES:
        return NotImplemented
    transposed = q._transposed and memory_format != torch.contiguous_format
    if not (transposed or can_orient(q)):
        return NotImplemented
    is_move = transposed == q._transposed and device != q.device
    if device is not None and is_move and is_offloading():
        stored = carried(q, device, non_blocking)
    else:
        stored = storage_of(q) if transposed else oriented(q)
        stored = stored.moved_to(q.device if device is None else device)
    if stored.scale is None and dtype in HALF_DTYPES:
        stored = stored._replace(packed=stored.packed.to(dtype))
    return PackedTensor(stored, dtype, transposed)


@_operator(aten.copy_.default)
def _copy_into(q: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(q, PackedTensor):
        return NotImplemented
    if is_merging_adapter():  # some of peft's methods merge through `copy_`
        raise ViewOrWriteError("merging would round away the adapter's small change to")
    target, source = storage_of(q), torch.as_tensor(source)
    values = None
    if isinstance(source, PackedTensor):
        if source.shape == q.shape and can_orient(source, q._transposed):
            values = _same_format_values(oriented(source, transpose=q._transposed), target)
        if values is None:
            source = source.dequantize()
    if values is None:
        if source.dtype in FORMATS:
            raise TypeError(
                f"cannot copy bare {source.dtype} codes, whose scale is unknown, into a "
                "PackedTensor; give them one with r8.from_codes"
            )
        source = source.detach().to(q.device).expand(q.shape)
        values = _quantized_like(source.mT if q._transposed else source, target)
    target.overwrite(values)
    return q


def _same_format_values(source: Storage, target: Storage) -> Storage | None:
    """`source` in the target's dialect and block, if it has the target's format and rotation.

    Its static input scale comes along, and its codes stay wherever the blocks allow.
    """
    have, want = FORMATS.get(source.packed.dtype), FORMATS.get(target.packed.dtype)
    if have is None or want is None or have.in_dialect(fnuz=want.is_fnuz) != want:
        return None
    if source.spec.rotation != target.spec.rotation:
        return None
    source = source.in_dialect(want)
    extents = list(zip(target.shape, source.block, target.block, strict=True))
    if any(coarse < size and coarse % fine for size, coarse, fine in extents):
        return _quantized_like(source.dequantize(torch.float32), target)._replace(
            input_scale=source.input_scale, input_zero_point=source.input_zero_point
        )
    # Each of the target's blocks lies within one of the source's, and takes that one's scale.
    scale = source.scale
    assert scale is not None
    for axis, (size, coarse, fine) in enumerate(extents):
        if coarse != fine:
            owner = torch.arange(0, size, fine, device=scale.device) // coarse
            scale = scale.index_select(axis, owner)
    return source._replace(spec=source.spec._replace(block=target.block), scale=scale)


def _quantized_like(values: Tensor, target: Storage) -> Storage:
    format = FORMATS.get(target.packed.dtype)
    if format is None:
        return plain_storage(values.to(target.packed.dtype), None, target.block)
    floats = values if values.is_floating_point() else values.float()
    block, rotation = target.block, target.spec.rotation
    return plain_storage(*quantize(floats, format, block, rotation=rotation), block, rotation)


# Gradients


@_function(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _ask_for_gradient(q: PackedTensor, requires_grad: bool = True) -> Any:
    if requires_grad:
        warnings.warn(
            "a PackedTensor is frozen: products give it no gradient, so it will not train. Leave "
            "its layer in floats with skip=, or call r8.dequantize_model(model). Where it is not "
            "meant to train, set requires_grad=False",
            stacklevel=3,
        )
    return NotImplemented


# Ways around the dispatcher, which would reach the wrapper's empty storage


@_function(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(q: PackedTensor, value: Tensor) -> None:
    if isinstance(value, PackedTensor):
        with without_subclass_overrides():
            q.data = value
        PackedTensor.__init__(q, storage_of(value), value.dtype, value._transposed)
    elif is_in_forward() and (value.shape, value.dtype) == (q.shape, q.dtype):
        store_own_write(q, value)
    else:
        raise ViewOrWriteError("assigning plain .data would replace")


def _refuse_as_plain_data(target: Tensor, source: Tensor) -> None:
    if isinstance(source, PackedTensor) and not isinstance(target, PackedTensor):
        raise TypeError(
            "a plain tensor cannot take a PackedTensor's memory; replace the whole parameter "
            "with nn.Parameter(packed, requires_grad=False), or assign packed.dequantize()"
        )


before_taking_memory(_refuse_as_plain_data)


@_operator(aten.set_.source_Tensor)
def _set(target: Tensor, source: Tensor) -> Any:
    _refuse_as_plain_data(target, source)
    return NotImplemented


@_function(can_exchange_data)
def _can_exchange_data(target: Tensor, source: Tensor) -> Any:
    return NotImplemented if type(target) is type(source) else False


@_function(Tensor.untyped_storage)
def _untyped_storage(q: PackedTensor) -> Any:
    """The codes' memory. torch's tracers need the wrapper's own, and never read it."""
    return NotImplemented if is_in_tracer() else q.packed.untyped_storage()


@_function(Tensor.share_memory_)
def _share_memory(q: PackedTensor) -> PackedTensor:
    for tensor in _inner_tensors(q):
        tensor.share_memory_()
    return q


@_function(Tensor.is_shared)
def _is_shared(q: PackedTensor) -> bool:
    return all(tensor.is_shared() for tensor in _inner_tensors(q))


@_function(Tensor.pin_memory)
def _pin_memory(q: PackedTensor) -> PackedTensor:
    return q if q.is_pinned() else PackedTensor(pinned(storage_of(q)), q.dtype, q._transposed)


@_function(Tensor.is_pinned)
def _is_pinned(q: PackedTensor, *device: Any) -> bool:
    return all(tensor.is_pinned(*device) for tensor in _inner_tensors(q))


@_function(Tensor.record_stream)
def _record_stream(q: PackedTensor, stream: Any) -> None:
    for tensor in _inner_tensors(q):
        tensor.record_stream(stream)


def _inner_tensors(q: PackedTensor) -> list[Tensor]:
    tensors = (getattr(storage_of(q), name) for name in TENSOR_FIELDS)
    return [tensor for tensor in tensors if tensor is not None]


@_function(Tensor.apply_, Tensor.map_, Tensor.map2_)
def _map_in_place(target: Tensor, *operands: Any) -> Tensor:
    if isinstance(target, PackedTensor):
        raise ViewOrWriteError("applying a function in place would write to")
    *tensors, function = operands
    method: Any = Tensor.map_ if len(tensors) == 1 else Tensor.map2_
    return method(target, *map(_values, tensors), function)


@_function(Tensor.storage, Tensor.__dlpack__)
@_function(getattr(Tensor, "const_data_ptr", Tensor.data_ptr))  # older releases lack it
def _memory(q: PackedTensor, **_: Any) -> int:
    raise TypeError(
        "a PackedTensor has no memory of the type that it stands for; read .packed and .scale, "
        "or .dequantize(), and write a model with r8.save"
    )


@_function(Tensor.data_ptr)  # last, as older releases have just registered it above
def _data_ptr(q: PackedTensor) -> int:
    """accelerate only compares addresses, to find tied weights."""
    return q.packed.data_ptr() if is_called_by_accelerate() else _memory(q)


@_function(Tensor.tolist)
def _tolist(q: PackedTensor) -> list:
    return _values(q).tolist()


@_function(Tensor.numpy)
def _numpy(q: PackedTensor, **options: Any) -> Any:
    return _values(q).numpy(**options)


@_function(Tensor.__array__)
def _array(q: PackedTensor, *args: Any, **kwargs: Any) -> Any:
    return _values(q).__array__(*args, **kwargs)
