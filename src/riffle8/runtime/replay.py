"""Putting captured graphs in the place of a model's `forward` while it generates.

transformers runs its loop unchanged, and reads the prompt in the ordinary way. Only the calls that
add one token to a cache are answered from a graph.
"""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from riffle8.models.fusion.recognize import CACHE_NAMES
from riffle8.models.sharded_layers import is_sharded
from riffle8.runtime import capture
from riffle8.runtime.cpu_graph import why_not_on_cpu
from riffle8.runtime.fingerprint import fingerprint, hooked_module
from riffle8.runtime.lookahead import with_lookahead
from riffle8.runtime.static_cache import why_not_static
from riffle8.runtime.step_graph import StepGraph, capacity_for
from riffle8.tensor import PackedTensor

logger = logging.getLogger("riffle8")

_SPARE_TOKENS = 8192  # how much cache the graphs that are not in use may hold between them


class _Graphs:
    """The graphs of one model, least recently used first."""

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self.by_key: dict[Hashable, StepGraph] = {}
        self.failure: str | None = None
        self._fingerprint: list[object] = []

    def refresh(self, model: Any) -> None:
        current = fingerprint(model)
        if current == self._fingerprint:
            return
        self.by_key.clear()
        self.failure, self._fingerprint = None, current
        # When the model is moved or cast, its old weights go, and the graphs' memory with them.
        # The reference is to the memory: torch cannot swap a parameter that has a weak one.
        weight = next(model.parameters())
        memory = (weight.packed if isinstance(weight, PackedTensor) else weight).untyped_storage()
        graphs = self.by_key
        self._watch = weakref.ref(memory, lambda _: graphs.clear())

    def make_room(self) -> None:
        while sum(graph.tokens_held for graph in self.by_key.values()) > _SPARE_TOKENS:
            del self.by_key[next(iter(self.by_key))]


_graphs_of: weakref.WeakKeyDictionary[Any, _Graphs] = weakref.WeakKeyDictionary()


class _Decoder:
    """Answers the forward calls of one call of `generate`."""

    def __init__(self, model: Any, graphs: _Graphs) -> None:
        self._model, self._forward, self._graphs = model, model.forward, graphs
        self._hooks_made = RemovableHandle.next_id
        self._thread = threading.get_ident()
        self._cache: Any = None
        self._graph: StepGraph | None = None
        self._declined = False

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if not (args or self._declined) and threading.get_ident() == self._thread:
            graph = self._graph_for(inputs)
            if graph is not None:
                return graph(inputs)
        return self._forward(*args, **inputs)

    def run_ahead(self, token: Tensor, context: int) -> None:
        if self._graph is not None and not self._declined:
            self._graph.run_ahead(token, context)

    def finish(self) -> None:
        """Separate the cache from the graph's memory, if anyone still holds that cache."""
        if self._graph is None:
            return
        self._graph.drop_guess()
        survivor, self._cache = weakref.ref(self._cache), None
        if (cache := survivor()) is not None:
            self._graph.mirror.release(cache)
        self._graph.mirror.forget()

    def _graph_for(self, inputs: dict[str, Any]) -> StepGraph | None:
        if self._hooks_made != RemovableHandle.next_id:  # by a logits processor, say
            self._hooks_made = RemovableHandle.next_id
            if hooked := hooked_module(self._model):
                return self._decline(f"{hooked} has a hook")
        name = next((each for each in CACHE_NAMES if inputs.get(each) is not None), None)
        if name is None:
            return self._decline("it uses no cache")
        cache, token = inputs[name], inputs.get("input_ids")
        if self._cache is None:
            self._cache = cache
        if reason := why_not_static(cache):
            return self._decline(reason)
        # Guidance runs the model on a second cache, which is left to run uncaptured.
        if cache is not self._cache or token is None or token.shape[1] != 1:
            return None
        length = cache.get_seq_length()
        if length == 0:
            return None
        if reason := _why_not_fixed(inputs, name, length):
            return self._decline(reason)

        capacity = capacity_for(length + 1)
        key = (
            capacity,
            torch.is_autocast_enabled(),
            *(_mark(*each, name) for each in inputs.items()),
        )
        graph = self._graphs.by_key.pop(key, None)
        if self._graph is not None and self._graph is not graph:
            self._graph.drop_guess()
        if graph is None:
            self._graphs.make_room()
            try:
                graph = StepGraph(self._forward, inputs, name, capacity)
            except torch.OutOfMemoryError:
                if is_sharded(self._model):  # the other ranks would go on without this one
                    raise
                return self._decline("there is no memory for a static cache")
            except Exception as error:  # a fault of the model's own will recur in the plain call
                self._graphs.failure = f"{type(error).__name__}: {error}"
                return self._decline(self._graphs.failure)
        if self._graph is not None and self._graph is not graph:
            self._graph.mirror.forget()
        self._graphs.by_key[key] = self._graph = graph
        return graph

    def _decline(self, reason: str) -> Any:
        _report(reason)
        self._declined = True
        return None


def _mark(name: str, value: Any, cache_name: str) -> Hashable:
    if isinstance(value, Tensor):
        return name, value.dtype, len(value) if name == "attention_mask" else value.shape
    return name, None if name == cache_name else value


def _why_not_fixed(inputs: dict[str, Any], cache_name: str, length: int) -> str | None:
    """Why a step's inputs cannot live at fixed addresses, or None if they can."""
    batch = len(inputs["input_ids"])
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            if value.shape[-2:] != (batch, length + 1 if name == "attention_mask" else 1):
                return f"its step takes {name} of shape {tuple(value.shape)}"
        elif name.startswith("output_") and value:
            return f"{name} was asked for"
        elif name != cache_name and not isinstance(value, (bool, int, float, str, type(None))):
            return f"its step takes {name}, a {type(value).__name__}"
    return None


def _why_not_capturable(model: Any) -> str | None:
    if not getattr(model, "_can_compile_fullgraph", False):
        return f"transformers does not declare {type(model).__name__} fit for a static cache"
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if model.config._attn_implementation not in ("sdpa", "eager"):
        return f"it uses {model.config._attn_implementation}"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    if name := hooked_module(model):
        return f"{name} has a hook"
    return None


def _report(reason: str) -> None:
    logger.info("generate runs this model uncaptured: %s", reason)


@contextlib.contextmanager
def replayed_steps(model: Any, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Within this, and in this thread, the model's decoding steps replay graphs where they can.

    It gives the options to generate with.
    """
    graphs = _graphs_of.setdefault(model, _Graphs())
    if not graphs.in_use.acquire(blocking=False):
        _report("another call is using its graphs")
        yield options
        return
    try:
        if capture.is_captured(next(model.parameters())):
            graphs.refresh(model)
            usable, reason = graphs, graphs.failure
        else:  # a CPU's graphs hold the weights, so they end with the call
            usable, reason = _Graphs(), why_not_on_cpu(model)
        if reason := reason or _why_not_capturable(model):
            _report(reason)
            yield options
        else:
            decoder = _Decoder(model, usable)
            if usable is graphs:
                options = with_lookahead(decoder.run_ahead, model, options)
            with _forward_replaced(model, decoder):
                yield options
    finally:
        graphs.in_use.release()


@contextlib.contextmanager
def _forward_replaced(model: Any, decoder: _Decoder) -> Iterator[None]:
    own_forward = vars(model).get("forward")

    @functools.wraps(model.forward)  # transformers chooses the inputs by the signature
    def forward(*args: Any, **inputs: Any) -> Any:
        return decoder(*args, **inputs)

    model.forward = forward
    try:
        yield
    finally:
        if own_forward is None:
            del model.forward
        else:
            model.forward = own_forward
        decoder.finish()
