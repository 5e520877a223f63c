"""A model's `forward`, which answers from a captured graph when one token is added to a cache."""

import contextlib
import functools
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedTokenizerBase

from riffle8.compat.modules import global_hook_tables
from riffle8.compat.torch_internals import is_transformed
from riffle8.compat.transformers_internals import attention_implementation, suits_static_cache
from riffle8.runtime import capture
from riffle8.runtime.cache import CACHE_NAMES
from riffle8.runtime.fixed_cache import measure
from riffle8.runtime.stand_in import StandIn
from riffle8.runtime.step_graph import StepGraph
from riffle8.runtime.watch import Watch, first_not_stock, foreign_forward
from riffle8.tracing import NotCapturableError, is_traced, reason_for

logger = logging.getLogger("riffle8")

_MOST_GRAPHS = 8
_SPARE_TOKENS = 8192  # how much dense cache the graphs that are not in use may hold between them
_SCALARS = (bool, int, float, str, type(None))


class CapturedForward(StandIn):
    __slots__ = (
        *("_checked_at_hook", "_failures", "_first_cache", "_graphs", "_in_use"),
        *("_is_generating", "_obstacle", "_reported", "_watch"),
    )
    method = "forward"
    serves_steps = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._in_use = threading.RLock()
        self._graphs: list[tuple[Hashable, Hashable, StepGraph]] = []  # the latest last
        self._watch: Watch | None = None
        self._obstacle: str | None = None  # in the model itself
        self._failures: dict[Hashable, str] = {}  # by the form of the inputs
        self._reported: str | None = None
        # Within `generate`, the model is checked once, unless someone makes a hook.
        self._is_generating, self._checked_at_hook = False, -1
        self._first_cache: Callable[[], Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if not torch.compiler.is_compiling() and self._in_use.acquire(blocking=False):
            try:
                inputs = dict(zip(_parameters(type(model).forward), args, strict=False), **kwargs)
                if len(inputs) == len(args) + len(kwargs) and (graph := self._graph(model, inputs)):
                    return graph(model, inputs)
            except NotCapturableError as reason:
                self._report(str(reason))
            finally:
                self._in_use.release()
        return self._class.forward(model, *args, **kwargs)

    @contextlib.contextmanager
    def generating(self) -> Iterator[bool]:
        """Whether the graphs are this call's. Those of another thread are not waited for."""
        if not self._in_use.acquire(blocking=False):
            self._report("another call is using its graphs")
            yield False
            return
        outer = self._is_generating, self._first_cache  # a model may be its own assistant
        self._drop_guess()
        self._is_generating, self._first_cache, self._checked_at_hook = True, None, -1
        self._reported = None
        try:
            yield True
        finally:
            self._is_generating, self._first_cache = outer
            self._checked_at_hook = -1
            try:
                self._release()
            finally:
                self._in_use.release()

    def run_ahead(self, token: Tensor, vocabulary: int, context: int) -> None:
        if self._graphs and self._first_cache and self._checked_at_hook == RemovableHandle.next_id:
            graph, cache = self._graphs[-1][2], self._first_cache()
            if cache is not None and graph.fixed.length < context:
                graph.run_ahead(cache, token, vocabulary)

    def forget(self) -> None:
        with self._in_use:
            self._release()
            self._graphs, self._watch, self._failures = [], None, {}
            self._checked_at_hook = -1

    def describe(self) -> str:
        if reason := _obstacle_in(self.model) or next(iter(self._failures.values()), None):
            return f"decoding steps: not captured, because {reason}"
        if self._reported:
            return f"decoding steps: recent ones were not captured, because {self._reported}"
        return "decoding steps: captured and replayed"

    def _graph(self, model: Any, inputs: dict[str, Any]) -> StepGraph | None:
        """One that is ready for these inputs. None, if they are no decoding step."""
        try:
            graph = self._find_graph(model, inputs)
        except NotCapturableError:
            self._drop_guess()
            self._first_cache = None
            raise
        if graph is None:
            self._drop_guess()
        return graph

    def _find_graph(self, model: Any, inputs: dict[str, Any]) -> StepGraph | None:
        name = next((each for each in CACHE_NAMES if inputs.get(each) is not None), None)
        token = inputs.get("input_ids")
        if name is None or type(token) is not Tensor or token.shape[1:] != (1,) or not len(token):
            return None
        if torch.is_grad_enabled() or is_traced(token) or is_transformed() or _is_capturing(token):
            return None
        self._check(model)
        cache, form = inputs[name], _form_of(inputs, name)
        if self._graphs and self._graphs[-1][0] == form and self._graphs[-1][2].fixed.holds(cache):
            graph = self._graphs[-1][2]
            _check_lengths(inputs, graph.fixed.length)
        else:
            self._drop_guess()
            if not getattr(cache, "is_initialized", True) and _is_empty(cache):
                return None  # a prompt of one token
            length, cache_form = measure(cache)
            _check_lengths(inputs, length)
            graph = self._take(form, cache_form, length) or self._capture(
                model, inputs, name, length
            )
            self._graphs.append((form, cache_form, graph))
            graph.fixed.lend_to(cache, length)
        if self._is_generating and self._first_cache is None:  # guidance has a second one
            self._first_cache = weakref.ref(cache)
        return graph

    def _check(self, model: Any) -> None:
        if self._checked_at_hook != RemovableHandle.next_id:
            if self._watch is None or not self._watch.holds():
                self.forget()
                self._watch, self._obstacle = Watch(model), _obstacle_in(model)
            self._checked_at_hook = RemovableHandle.next_id if self._is_generating else -1
        if self._obstacle:
            raise NotCapturableError(self._obstacle)

    def _take(self, form: Hashable, cache_form: Hashable, length: int) -> StepGraph | None:
        for index, (*forms, graph) in enumerate(self._graphs):
            if forms == [form, cache_form] and graph.fixed.fits(length):
                return self._graphs.pop(index)[2]
        return None

    def _capture(self, model: Any, inputs: dict[str, Any], name: str, length: int) -> StepGraph:
        form, graphs = _form_of(inputs, name), self._graphs
        if form in self._failures:
            raise NotCapturableError(self._failures[form])
        if inputs.get("position_ids") is None and _shifts_positions(model):
            raise NotCapturableError("its positions depend on its images, and none were given")
        while len(graphs) >= _MOST_GRAPHS or _dense_tokens(graphs) > _SPARE_TOKENS:
            del graphs[0]  # whoever has borrowed its memory keeps that
        try:
            return StepGraph(self.original(model), inputs, name, length)
        except Exception as error:  # a fault of the model's own will recur in the plain call
            self._failures[form] = reason_for(error)
        finally:
            self._watch = Watch(model)  # the first step may have merged weights
        raise NotCapturableError(self._failures[form])

    def _drop_guess(self) -> None:
        if self._graphs:
            self._graphs[-1][2].drop_guess()

    def _release(self) -> None:
        self._drop_guess()
        for *_, graph in self._graphs:
            graph.fixed.release()
        # Memory may be there next time.
        self._failures = {k: v for k, v in self._failures.items() if "OutOfMemory" not in v}

    def _report(self, reason: str) -> None:
        if reason != self._reported:
            self._reported = reason
            logger.info("this model's decoding steps run uncaptured: %s", reason)


@functools.lru_cache(64)
def _parameters(forward: Callable) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _dense_tokens(graphs: list[tuple[Hashable, Hashable, StepGraph]]) -> int:
    return sum(graph.fixed.dense_tokens for *_, graph in graphs)


def _is_capturing(token: Tensor) -> bool:
    return token.is_cuda and torch.cuda.is_current_stream_capturing()


def _is_empty(cache: Any) -> bool:
    return not any(
        getattr(each, "is_initialized", False)
        or any(getattr(each, "has_previous_state", {}).values())
        for each in cache.layers
    )


def _shifts_positions(model: nn.Module) -> bool:
    return any(hasattr(each, "rope_deltas") for each in model.modules())


def _form_of(inputs: dict[str, Any], cache_name: str) -> Hashable:
    """All that a graph fixes about a step's inputs, the cache aside."""
    device = inputs["input_ids"].device
    if torch.is_autocast_enabled(device.type) and not capture.is_captured(inputs["input_ids"]):
        raise NotCapturableError("autocast is in force")
    form: list[object] = [
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    ]
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.device == device:
            form.append(
                (name, value.shape[0] if name == "attention_mask" else value.shape, value.dtype)
            )
        elif name.startswith("output_") and value:
            raise NotCapturableError(f"{name} was asked for")
        elif isinstance(value, _SCALARS):
            form.append((name, value))
        elif name == cache_name or value == {} or isinstance(value, PreTrainedTokenizerBase):
            form.append(name)  # a tokenizer comes along for `stop_strings`
        else:
            raise NotCapturableError(f"its step takes {name}, a {type(value).__name__}")
    return tuple(form)


def _check_lengths(inputs: dict[str, Any], length: int) -> None:
    """Only the mask may grow with the text."""
    batch = len(inputs["input_ids"])
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            continue
        if name == "attention_mask":
            is_fit = value.shape == (batch, length + 1)
        else:
            is_fit = value.shape[-2:] in ((batch, 1), (1, 1)) or length + 1 not in value.shape
        if not is_fit:
            raise NotCapturableError(f"its step takes {name} of shape {tuple(value.shape)}")


def _obstacle_in(model: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    is_declared = any(
        getattr(vars(each).get("forward"), "serves_steps", False)
        for each in model.modules()
        if each is not model
    )
    if not (is_declared or suits_static_cache(model)):
        return f"transformers does not declare {type(model).__name__} fit for a static cache"
    implementation = attention_implementation(model.config.get_text_config(decoder=True))
    if implementation not in ("sdpa", "eager"):
        return f"it uses {implementation}"
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or devices.pop().type not in ("cuda", "cpu"):
        return "it is not on one GPU or on the CPU"
    if any(global_hook_tables()):
        return "every module has a hook"
    if reason := foreign_forward(model):
        return f"it {reason}"
    # A replay would call no hook, and other code may do what a capture does not see.
    return first_not_stock(model, also=("peft",))
