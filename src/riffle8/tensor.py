"""PackedTensor: 8-bit codes that know their format, scale block and layout."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from riffle8.blocks import Block
from riffle8.compat.torch_internals import (
    forbid_data_pointer,
    make_wrapper_subclass,
    without_subclass_overrides,
)
from riffle8.formats import dtype_name
from riffle8.layouts import PLAIN, layout_named
from riffle8.ops.arguments import check_float_dtype
from riffle8.ops.dequantize import dequantize
from riffle8.ops.input_rule import InputRule
from riffle8.ops.storage import TENSOR_FIELDS, Spec, Storage, plain_storage
from riffle8.rotation import check_rotation

PICKLE_VERSION = 2  # which adds the rotation. A tensor without one is still written as version 1


class ViewOrWriteError(TypeError):
    """Its argument says what would be done, as in "aten.add_ would write to"."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} a PackedTensor, whose elements are reordered and share scales; work "
            "on .dequantize(), and store new values with .copy_(). To merge an adapter or to "
            "change a model's weights, call r8.dequantize_model(model) first"
        )


def _in_place(method: str) -> Callable[..., Any]:
    """torch's own `+=` swallows a TypeError, and Python then rebinds the name to `a + b`."""
    return lambda self, *operands: getattr(self, method)(*operands)


class PackedTensor(Tensor):
    """Stands for a float tensor, and has its shape, dtype and device.

    Make one with `quantize`, `from_codes` or `preshuffle`.
    """

    # What torch's functions and operators do with one; riffle8.overrides fills these in.
    _functions: ClassVar[dict[Callable, Callable]] = {}
    _dispatch: ClassVar[Callable[..., Any]]
    _run_on_values: ClassVar[Callable[..., Any]]

    _stored_shape: tuple[int, ...]
    _spec: Spec
    _transposed: bool  # a view with the last two axes of the storage exchanged
    _packed: Tensor
    _scale: Tensor | None
    _input_scale: Tensor | None
    _input_zero_point: Tensor | None
    _code_sums: Tensor | None

    @staticmethod
    def __new__(
        cls: type["PackedTensor"],
        stored: "Storage | PackedTensor",
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        requires_grad: bool = False,
    ) -> "PackedTensor":
        if isinstance(stored, Tensor):
            return _rewrapped(stored, requires_grad)
        shape, strides = list(stored.shape), [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * torch.sym_max(size, 1))
        if transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        wrapper = make_wrapper_subclass(
            cls, shape, strides=strides, dtype=dtype, device=stored.packed.device
        )
        forbid_data_pointer(wrapper)  # it is null, and C++ code would follow it
        return wrapper

    def __init__(
        self,
        stored: "Storage | PackedTensor",
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        requires_grad: bool = False,
    ) -> None:
        if isinstance(stored, Tensor):
            return
        self._stored_shape, self._spec, self._packed, self._scale = stored[:4]
        self._input_scale, self._input_zero_point, self._code_sums = stored[4:]
        self._transposed = transposed

    @property
    def codes(self) -> Tensor:
        """The elements in logical order, whatever the layout. Rotated, if the tensor is."""
        codes = storage_of(self).codes
        return codes.mT if self._transposed else codes

    @property
    def packed(self) -> Tensor:
        """The storage itself, in kernel order, padding included. Write through `copy_` only."""
        return self._packed

    @property
    def scale(self) -> Tensor | None:
        """One float32 for each block; None for a 16-bit weight."""
        return self._scale.mT if self._transposed and self._scale is not None else self._scale

    @property
    def block(self) -> Block:
        block = storage_of(self).block
        return block[:-2] + block[:-3:-1] if self._transposed else block

    @property
    def rotation(self) -> int | None:
        """How long the runs are that were rotated before rounding, if any were."""
        return self._spec.rotation

    @property
    def layout_name(self) -> str:
        return self._spec.layout

    @property
    def inputs(self) -> InputRule | None:
        """How a float input to this weight is quantized; None if it is not."""
        return storage_of(self).rule

    def with_inputs(self, rule: InputRule | None) -> "PackedTensor":
        """The same storage under another input rule."""
        return PackedTensor(storage_of(self).with_rule(rule), self.dtype, self._transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, as a plain tensor."""
        check_float_dtype("dtype", dtype)
        values = dequantize(storage_of(self), dtype)
        return values.mT if self._transposed else values

    def __repr__(self) -> str:  # type: ignore[override]
        rotation = f"rotation={self.rotation}, " if self.rotation else ""
        return (
            f"PackedTensor(shape={tuple(self.shape)}, dtype={dtype_name(self.dtype)}, "
            f"codes={dtype_name(self._packed.dtype)}, block={self.block}, {rotation}"
            f"layout={self.layout_name!r}, device='{self.device}')"
        )

    __iadd__, __isub__, __imul__ = _in_place("add_"), _in_place("sub_"), _in_place("mul_")
    __itruediv__ = __idiv__ = _in_place("div_")
    __ifloordiv__ = _in_place("floor_divide_")
    __imod__, __ipow__ = _in_place("remainder_"), _in_place("pow_")
    __iand__, __ior__ = _in_place("bitwise_and_"), _in_place("bitwise_or_")
    __ixor__ = _in_place("bitwise_xor_")
    __ilshift__, __irshift__ = _in_place("bitwise_left_shift_"), _in_place("bitwise_right_shift_")

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in cls._functions:
            result = cls._functions[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        try:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        except ViewOrWriteError as refusal:
            return cls._run_on_values(func, args, kwargs, refusal)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        return cls._dispatch(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        names = [f"_{name}" for name in TENSOR_FIELDS if getattr(self, f"_{name}") is not None]
        return names, (self._spec, self.dtype, self._transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Any], context: tuple, size: Sequence[int], stride: Sequence[int]
    ) -> "PackedTensor":
        spec, dtype, transposed = context
        shape = tuple(size)
        if transposed:
            shape = shape[:-2] + shape[:-3:-1]
        tensors: list[Any] = [inner.get(f"_{name}") for name in TENSOR_FIELDS]
        return PackedTensor(Storage(shape, spec, *tensors), dtype, transposed)

    def __deepcopy__(self, memo: dict) -> "PackedTensor":
        stored = storage_of(self).copied_to(self.device)
        copy = PackedTensor(stored, self.dtype, self._transposed)
        return _as_parameter(copy, self.requires_grad) if _is_parameter(self) else copy

    def __reduce_ex__(self, protocol: Any) -> tuple:
        stored = storage_of(self)
        codes = _without_neighbours(stored.codes)
        # docs/architecture.md describes this record. Every later release must read it.
        record = {
            "version": 1,
            "codes": codes.view(torch.uint8) if stored.scale is not None else codes,
            "format": dtype_name(stored.packed.dtype),
            "scale": None if stored.scale is None else _without_neighbours(stored.scale),
            "block": stored.spec.block,
            "layout": "auto" if stored.spec.auto else stored.spec.layout,
            "dtype": dtype_name(self.dtype),
            "transposed": self._transposed,
            "input_block": stored.spec.input_block,
            "input_symmetric": stored.spec.input_symmetric,
            "input_amax_limit": stored.spec.input_amax_limit,
            "input_scale": stored.input_scale,
            "input_zero_point": stored.input_zero_point,
            "parameter": _is_parameter(self),
            "requires_grad": self.requires_grad,
        }
        if self.rotation is not None:
            record |= {"version": PICKLE_VERSION, "rotation": self.rotation}
        return rebuild_packed_tensor, (record,)


# These are functions because torch.compile traces into functions, but not into a tensor's methods.


def storage_of(q: PackedTensor) -> Storage:
    """The storage as it lies in memory, which a transposed view does not change."""
    # An activation's size may be symbolic, which torch.compile follows only through tensors.
    is_plain = q._spec.layout == PLAIN.name
    return Storage(
        tuple(q._packed.shape) if is_plain else q._stored_shape,
        q._spec,
        q._packed,
        q._scale,
        q._input_scale,
        q._input_zero_point,
        q._code_sums,
    )


def oriented(q: PackedTensor, transpose: bool = False) -> Storage:
    """A storage of q's values, or of its transpose's; a copy where it has to be."""
    stored = storage_of(q)
    return stored if q._transposed == transpose else stored.transposed()


def can_orient(q: PackedTensor, transpose: bool = False) -> bool:
    """A rotation ties the codes to the axis along which it ran."""
    return q._transposed == transpose or q._spec.rotation is None


def view_of(q: PackedTensor, transpose: bool = False) -> PackedTensor:
    # A view takes its base's version counter, so it is an inference tensor only if that is.
    inference = q.is_inference()
    same_mode = inference == torch.is_inference_mode_enabled()
    with contextlib.nullcontext() if same_mode else torch.inference_mode(inference):
        return PackedTensor(storage_of(q), q.dtype, q._transposed != transpose)


def rebuild_packed_tensor(record: dict[str, Any]) -> PackedTensor:
    """Pickles name this function, so it keeps its name and module for good."""
    if record["version"] > PICKLE_VERSION:
        raise ValueError(
            f"this PackedTensor was stored in format {record['version']}, and this riffle8 reads "
            f"formats up to {PICKLE_VERSION}; upgrade riffle8"
        )
    codes = record["codes"].view(getattr(torch, record["format"])).contiguous()
    rotation = check_rotation(record.get("rotation"))
    stored = plain_storage(codes, record["scale"], record["block"], rotation)
    stored = stored._replace(
        spec=stored.spec._replace(
            input_block=record["input_block"],
            input_symmetric=record["input_symmetric"],
            input_amax_limit=record["input_amax_limit"],
        ),
        input_scale=record["input_scale"],
        input_zero_point=record["input_zero_point"],
    )
    stored = stored.packed_as(
        None if record["layout"] == "auto" else layout_named(record["layout"])
    )
    tensor = PackedTensor(stored, getattr(torch, record["dtype"]), record["transposed"])
    return _as_parameter(tensor, record["requires_grad"]) if record["parameter"] else tensor


def _without_neighbours(tensor: Tensor) -> Tensor:
    """A view of a merged weight would be pickled with all of that weight."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def _rewrapped(value: Tensor, requires_grad: bool) -> PackedTensor:
    """accelerate makes a parameter anew as `type(old)(value, requires_grad=...)`."""
    if not isinstance(value, PackedTensor):
        raise TypeError(
            "a plain tensor cannot take the place of a PackedTensor; quantize it with "
            "r8.quantize, or if it is from an offloading folder, empty that folder"
        )
    return _as_parameter(value, requires_grad)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _as_parameter(tensor: PackedTensor, requires_grad: bool) -> Any:
    return torch.nn.Parameter(tensor, requires_grad)  # which stays a PackedTensor


torch.serialization.add_safe_globals([rebuild_packed_tensor])
