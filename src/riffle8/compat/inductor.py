"""Adding a rewrite to the passes that Inductor runs on a functional graph."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node


def rewrite_calls(operator: Any, can_inline: Callable[..., bool], inline: Callable) -> None:
    """Equal calls of `operator` become one, and then `inline` where `can_inline` allows it.

    Both functions take the operator's arguments. Graphs without the operator are not affected.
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
