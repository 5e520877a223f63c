"""The parameters that an engine loads a checkpoint into. They hold nothing, and pass it all on."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from riffle8.checkpoints.errors import CheckpointError
from riffle8.formats import dtype_name
from riffle8.functional import preshuffle
from riffle8.integrations.engines.assembly import (
    INPUT_SCALE,
    INPUT_ZERO_POINT,
    SCALE,
    Assembly,
    checked_dtype,
    needed_companions,
    random_weight,
)
from riffle8.integrations.engines.policy import Policy, Treatment
from riffle8.integrations.engines.share import Share
from riffle8.nn.linear import as_parameter
from riffle8.nn.stored_scales import INPUT_SCALES, ROTATION, WEIGHT_SCALES
from riffle8.tensor import PackedTensor

Loader = Callable[..., Any]  # an engine's: (parameter, tensor, *where it belongs)

_WEIGHT, _WEIGHT_ZERO_POINT = "weight", "weight_zero_point"
_KINDS = {
    **dict.fromkeys(WEIGHT_SCALES, SCALE),
    **dict.fromkeys(INPUT_SCALES, INPUT_SCALE),
    "input_zero_point": INPUT_ZERO_POINT,
    _WEIGHT_ZERO_POINT: _WEIGHT_ZERO_POINT,
    ROTATION: ROTATION,
    "input_scale_ub": "a copy of the configuration's limit",
}
_ONE_AT_A_TIME = threading.RLock()  # some of SGLang's models load from a pool of threads


class Engine(Protocol):
    """How an engine loads a weight."""

    loads_dummies: bool  # it reads no checkpoint, and the weights are to be random

    def placeholder(
        self, shape: tuple[int, ...], dtype: torch.dtype, stored: torch.dtype
    ) -> Tensor:
        """What stands for a weight of `dtype`, in no memory, until it arrives as `stored`."""

    def as_loadable(self, data: Tensor, *, is_stack: bool) -> Tensor:
        """`data` as a parameter that the engine's loaders can fill."""

    def part_key(self, where: dict[str, Any]) -> Hashable:
        """From a loader's further arguments, what a matrix has in common with its scales."""

    def count_parts(self, layer: nn.Module, parts: int, where: dict[str, Any]) -> int:
        """How many of this rank's merged projections or expert matrices a call is for."""


class Slot(nn.Parameter):
    """Its `weight_loader` leads to a Receiver.

    A model may set a loader of its own as it is built, for rows in an unusual order. The Receiver
    then places tensors by that one. What is set later, by a reload, wraps the Receiver's.
    """

    _receiver: "Receiver"
    _kind: str
    _placing: Loader | None
    _wrapped: Loader | None = None

    @property
    def weight_loader(self) -> Loader:
        if self._placing is None:
            raise AttributeError("weight_loader")
        return self._wrapped or self._receiver.loader(self._kind, self._placing)

    @weight_loader.setter
    def weight_loader(self, loader: Loader) -> None:
        setattr(self, "_wrapped" if self._receiver.is_loaded else "_placing", loader)

    @weight_loader.deleter
    def weight_loader(self) -> None:
        self._placing = None


class Receiver:
    """Gives a layer its 8-bit weight as soon as all of it has arrived, and updates it in place.

    stem: what the names of this weight's parameters begin with, such as "w13_".
    """

    def __init__(
        self, policy: Policy, treatment: Treatment, share: Share, engine: Engine, stem: str = ""
    ) -> None:
        self._policy, self._treatment, self._share = policy, treatment, share
        self._engine, self._stem, self._name = engine, stem, stem + _WEIGHT
        self._assembly: Assembly | None = None
        self._is_placing = False
        self.is_loaded = False

    def attach(self, layer: nn.Module, loader: Loader) -> None:
        self._layer = weakref.ref(layer)  # vLLM keeps the slots in a table for as long as it lives
        share, treatment = self._share, self._treatment
        stored = treatment.code_dtype if treatment.is_stored else share.dtype
        nothing = self._engine.placeholder(share.shape, share.dtype, stored)
        weight = self._slot(_WEIGHT, nothing, loader)
        if share.experts is None:
            vars(weight).update(output_dim=0, input_dim=1)
        layer.register_parameter(self._name, weight)
        for name, kind in _KINDS.items() if treatment.is_stored else ():
            # vLLM takes a reload for complete once as many numbers have come as there is room for.
            room = len(share.part_rows) * (share.experts or 1) if name in self._awaited() else 0
            slot = self._slot(kind, torch.ones(room, dtype=torch.float32), loader)
            if kind == SCALE and treatment.scheme.block != "tensor":
                # Models look for these when they reorder or turn a weight's rows.
                is_by_row = treatment.scheme.block == "row"
                vars(slot).update(output_dim=0, quant_method="channel" if is_by_row else "block")
            layer.register_parameter(self._stem + name, slot)
        if treatment.widens and self._engine.loads_dummies:  # a model may read it before `finish`
            self._install(random_weight(self._share, self._treatment))

    def loader(self, kind: str, placing: Loader) -> Loader:
        """What the engine calls in place of its own loader, `placing`."""
        signature = inspect.signature(placing)

        @functools.wraps(placing)
        def load(*args: Any, **kwargs: Any) -> Any:
            with _ONE_AT_A_TIME:
                if self._is_placing:  # a model's own loader has wrapped this one
                    return placing(*args, **kwargs)
                try:
                    return self._receive(kind, placing, signature.bind(*args, **kwargs))
                except BaseException:
                    self.discard()
                    raise

        return load

    def finish(self) -> None:
        """At the end of a load or an update."""
        assembly, self._assembly = self._assembly, None
        if assembly is not None and assembly.has_begun:
            raise CheckpointError(f"{self._share.name} has arrived without {assembly.lack()}")
        if isinstance(getattr(self._owner(), self._name), Slot):
            if self.is_loaded or not self._engine.loads_dummies:
                raise CheckpointError(
                    f"no weight has arrived for {self._share.name}: the checkpoint lacks it, or "
                    "this model loads it in a way of its own, and riffle8's skip must name it"
                )
            self._install(random_weight(self._share, self._treatment))
        self.is_loaded = True

    def discard(self) -> None:
        """Forget what a failed update has left."""
        self._assembly = None

    def _receive(self, kind: str, placing: Loader, call: inspect.BoundArguments) -> object:
        """Gives whether the tensor is for this rank, which vLLM asks of experts."""
        (_, slot), (source, tensor), *rest = call.arguments.items()
        call.arguments[source] = None  # the call is kept until the weight is whole
        where, place = dict(rest), functools.partial(self._place, placing, call, slot)
        key = self._engine.part_key(where)
        # vLLM's reload puts the slots back on meta, and at first only counts what is copied there.
        is_count = self.is_loaded and getattr(self._owner(), self._name).is_meta
        if kind == _WEIGHT and is_count:
            checked_dtype(tensor, self._share, self._treatment)
            return place(slot.data, tensor)
        if kind == _WEIGHT:
            answer = self._begun().add_matrix(key, tensor, place)
        else:
            parts = self._engine.count_parts(self._owner(), len(self._share.part_rows), where)
            answer = parts > 0
            if is_count:
                slot.data[:parts].copy_(slot.data[:parts])
                return answer
            self._add_companion(key, kind, tensor)
        if self._assembly is not None and self._assembly.lack() is None:
            weight, self._assembly = self._assembly.result(), None
            self._install(weight)
        return answer

    def _place(
        self, placing: Loader, call: inspect.BoundArguments, slot: Tensor, to: Tensor, of: Tensor
    ) -> object:
        """Makes the engine's call again, to copy this rank's part `of` another tensor."""
        loadable = self._engine.as_loadable(to, is_stack=to.dim() == 3)
        if isinstance(slot, Slot):  # with what the model has noted on it
            vars(loadable).update({name: v for name, v in vars(slot).items() if name[0] != "_"})
        names = list(call.arguments)[:2]
        again = inspect.BoundArguments(call.signature, call.arguments.copy())
        again.arguments.update(zip(names, (loadable, of), strict=True))
        self._is_placing = True
        try:
            return placing(*again.args, **again.kwargs)
        finally:
            self._is_placing = False

    def _owner(self) -> nn.Module:
        layer = self._layer()
        assert layer is not None
        return layer

    def _begun(self) -> Assembly:
        if self._assembly is None:
            self._assembly = Assembly(self._share, self._treatment)
        return self._assembly

    def _slot(self, kind: str, data: Tensor, loader: Loader) -> Slot:
        slot = Slot(data, requires_grad=False)
        slot._receiver, slot._kind, slot._placing = self, kind, loader
        return slot

    def _awaited(self) -> list[str]:
        """The usual names of the companions that must come."""
        scale = self._treatment.scale_name
        usual = {SCALE: scale, INPUT_SCALE: "input_scale", INPUT_ZERO_POINT: "input_zero_point"}
        return [usual[kind] for kind in needed_companions(self._share, self._treatment)]

    def _add_companion(self, key: Hashable, kind: str, numbers: Tensor) -> None:
        name, scheme = self._share.name, self._treatment.scheme
        is_symmetric = scheme.inputs is None or scheme.inputs.symmetric
        must_be_zero = kind == _WEIGHT_ZERO_POINT or (kind == INPUT_ZERO_POINT and is_symmetric)
        if must_be_zero and numbers.float().any():
            raise CheckpointError(f"{name} is symmetric, but its {kind} is not zero")
        if kind == ROTATION and numbers.flatten().tolist() != [scheme.rotation]:
            raise CheckpointError(f"{name} is marked as rotated, but its format is not")
        if kind == INPUT_SCALE and not scheme.static:
            self._policy.warn("the checkpoint's input scales are not used, as it is not static")
        if kind in needed_companions(self._share, self._treatment):
            self._begun().add_companion(key, kind, numbers)

    def _install(self, weight: Tensor) -> None:
        layer, treatment = self._owner(), self._treatment
        current = getattr(layer, self._name)
        if isinstance(weight, PackedTensor) and treatment.widens:
            weight = weight.dequantize(self._share.dtype)
        if not isinstance(current, Slot):
            current.data.copy_(weight)  # captured graphs hold its addresses
            return
        if not self.is_loaded:  # otherwise vLLM is reloading, and copies it to the first one
            weight = self._for_kernels(weight)
        parameter: Any = as_parameter(weight)
        if current._placing is not None:  # for an update that comes straight to the parameter
            parameter.weight_loader = self.loader(_WEIGHT, current._placing)
        setattr(layer, self._name, parameter)

    def _for_kernels(self, weight: Tensor) -> Tensor:
        share, treatment = self._share, self._treatment
        kind = "linear layers" if share.experts is None else "experts"
        if isinstance(weight, PackedTensor):
            packed = preshuffle(weight)
        elif not treatment.is_stored:
            packed = treatment.scheme.pack(weight, share.computed_inputs(treatment.scheme))
        elif share.experts is None:
            if not treatment.widens:
                self._policy.tell("runs in floats the layers that the checkpoint holds in floats")
            return weight
        else:
            raise CheckpointError(
                f"{share.name} is stored in floats, in an 8-bit checkpoint; name it in riffle8's "
                "skip, which leaves it to the engine"
            )
        if treatment.scheme.static and not share.has_static_inputs(treatment.scheme):
            self._policy.warn("experts compute each token's scale, in place of their static ones")
        block = "row" if isinstance(treatment.scheme.block, str) else packed.block[-2:]
        self._policy.tell(
            f"runs {kind} in {dtype_name(packed.packed.dtype)}, "
            f"{'rotated, ' * bool(packed.rotation)}with block={block!r}, in the "
            f"{packed.layout_name} layout"
        )
        return packed
