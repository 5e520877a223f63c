"""Teaching Inductor about an operator. Graphs without that operator are not affected."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node


def rewrite_calls(operator: Any, can_inline: Callable[..., bool], inline: Callable) -> None:
    """Equal calls of `operator` become one, and then `inline` where `can_inline` allows it.

    Both functions take the operator's arguments.
    """
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    def merge(match: Any, *arguments: Any) -> None:
        call = match.output_node()
        first = min(u for u in arguments[0].users if u.target is operator and u.args == call.args)
        if first is not call:
            call.replace_all_uses_with(first)
            match.erase_nodes()

    def spell_out(match: Any, *arguments: Any) -> None:
        places = [place for place, each in enumerate(arguments) if isinstance(each, Node)]

        def with_tensors(*tensors: Any) -> list[Any]:
            given = dict(zip(places, tensors, strict=True))
            return [given.get(place, each) for place, each in enumerate(arguments)]

        nodes = [arguments[place] for place in places]
        if can_inline(*with_tensors(*(each.meta["val"] for each in nodes))):
            match.replace_by_example(lambda *tensors: inline(*with_tensors(*tensors)), nodes)

    for handler, patterns in zip((merge, spell_out), pass_patterns, strict=False):
        register_graph_pattern(CallFunctionVarArgs(operator), pass_dict=patterns)(handler)


def share_inputs(operator: Any) -> None:
    """Calls of `operator` that read one tensor get one buffer.

    Inductor would learn this at the first call that it lowers. That is too late for the inputs of
    a process's first graph, which it would write once for each call.
    """
    from torch._inductor.lowering import add_needs_realized_inputs

    add_needs_realized_inputs(operator)


def hold_rows_in_registers(operator: Any) -> None:
    """In the kernels that `operator` is inlined into.

    Past 1,024 columns Inductor would loop over a row once for each reduction, and hand it from
    one loop to the next through memory, in float32.
    """
    from torch._inductor.choices import InductorChoices

    usual_choice = InductorChoices.should_use_persistent_reduction

    def choose(features: Any, cooperative_reduction: bool) -> bool:
        is_ours = any(
            str(origin.meta.get("original_aten")) == str(operator)
            for each in features.reduction_nodes()
            for origin in each.node.get_origins()
        )
        if is_ours and not cooperative_reduction and features.reduction_numel.is_number:
            return True
        return usual_choice(features, cooperative_reduction)

    InductorChoices.should_use_persistent_reduction = staticmethod(choose)  # type: ignore[method-assign]
