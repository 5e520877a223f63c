"""What the `forward` of a fused decoder and of a fused encoder share: a plan, and its check."""

import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from riffle8.compat.modules import global_hook_tables, hook_tables
from riffle8.compat.torch_internals import is_jit_tracing, is_transformed
from riffle8.models.call import NotFusableError, has_dropout, require
from riffle8.runtime.stand_in import StandIn
from riffle8.runtime.watch import Watch, foreign_code, why_not_stock

PlanT = TypeVar("PlanT")

_planning = threading.RLock()


class PlannedForward(StandIn, Generic[PlanT]):
    __slots__ = ("_may_add_gradients", "_state")
    method = "forward"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._state: tuple[Watch, PlanT | str] | None = None
        self._may_add_gradients = False

    def make_plan(self, stack: Any) -> PlanT:
        """Raises NotFusableError. The plan must not hold the stack itself."""
        raise NotImplementedError

    def explain(self, plan: PlanT) -> Iterator[tuple[str, str]]:
        """Paths within the stack, each with what is fused there."""
        raise NotImplementedError

    def forget(self) -> None:
        self._state = None

    def plan(self) -> PlanT | str:
        """For the stack as it is now, or the reason why there is none."""
        if (state := self._state) is not None and state[0].holds():
            return state[1]
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a graph is being captured"  # moving weights would only be recorded, not done
        with _planning, torch.inference_mode(False), torch.no_grad():
            self._state = state = None  # it holds the weights that merging replaces
            try:
                plan: PlanT | str = self.make_plan(self.model)
            except NotFusableError as reason:
                plan = str(reason)
            # Even a hook of transformers' own can, as `enable_input_require_grads` makes one.
            self._may_add_gradients = any(
                any(hook_tables(each)) or why_not_stock(each, ("peft",))
                for each in list(self.model.modules())[1:]
            )
            self._state = Watch(self.model), plan
        return plan

    def plan_for_call(self) -> PlanT | None:
        # A trace would keep a page table's addresses, and fused kernels have no tangents.
        if torch.compiler.is_compiling() or is_jit_tracing() or is_transformed():
            return None
        plan = self.plan()
        is_refused = isinstance(plan, str) or (self._may_add_gradients and torch.is_grad_enabled())
        return None if is_refused else plan  # type: ignore[return-value]


def require_plain_stack(stack: Any) -> list[Tensor]:
    """Its parameters."""
    parameters = list(stack.parameters())
    require(not any(global_hook_tables()), "every module has a hook")
    require(not (reason := foreign_code(stack)), f"it {reason}")
    require(not any(each.is_meta for each in parameters), "some of its weights hold no values")
    require(parameters[0].dtype != torch.float64, "it computes in float64")
    is_training = any(each.training for each in stack.modules())
    drops = is_training and (has_dropout(stack.config) or has_dropout(stack))
    require(not drops, "it trains with dropout")
    return parameters
