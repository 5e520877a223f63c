"""A pass for vLLM's compiler, which hands a norm or a SiLU to the product that reads it."""

import logging
import operator
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from riffle8.compat import vllm_internals as vllm
from riffle8.integrations.engines import products

aten, ours = torch.ops.aten, torch.ops.riffle8
_CAST = torch.ops.prims.convert_element_type.default
_logger = logging.getLogger("vllm.riffle8")


class FusionPass(vllm.InductorPass):
    """first: the user's own pass, whose place in the configuration this one takes."""

    def __init__(self, first: Any = None) -> None:
        self._first = first

    def __call__(self, graph: Graph) -> None:
        if self._first is not None and vllm.is_applicable(self._first):
            self._first(graph)
        found = list(graph.find_nodes(op="call_function", target=ours.engine_linear.default))
        norms = silus = 0
        for product in found:
            if _fuse_norm(graph, product):
                norms += 1
            elif _fuse_silu(graph, product):
                silus += 1
        if found:
            _logger.info(
                "riffle8: of a graph's %d products, %d take in a norm and %d a SiLU",
                *(len(found), norms, silus),
            )

    def uuid(self) -> str:
        """Part of the compile cache's key. Neither file is among those that vLLM sees traced."""
        sources = [Path(file).read_text() for file in (__file__, products.__file__)]
        return self.hash_source(*sources, "" if self._first is None else str(self._first.uuid()))


def _fuse_norm(graph: Graph, product: Node) -> bool:
    normed, *weight_and_bias = product.args
    assert isinstance(normed, Node)
    node: Any = normed.args[0] if _is(normed, operator.getitem) and normed.args[1] == 0 else normed
    norm = vllm.read_norm(node)
    if norm is None or len(normed.users) > 1:
        return False
    # The product moves up to the norm, since the sum may be read between them.
    if any(each.op != "placeholder" for each in product.all_input_nodes if each is not normed):
        return False
    x, residual = _value(norm.x), None if norm.residual is None else _value(norm.residual)
    if residual is not None and (residual.dtype != x.dtype or residual.dim() != x.dim()):
        return False

    with graph.inserting_before(node):
        fused = graph.call_function(ours.engine_rmsnorm_linear.default, (*norm, *weight_and_bias))
        y, total = (graph.call_function(operator.getitem, (fused, index)) for index in (0, 1))
    with x.fake_mode:
        y.meta["val"] = _value(product)
        total.meta["val"] = x.new_empty(0 if residual is None else x.shape)
    fused.meta["val"] = _value(y), _value(total)
    product.replace_all_uses_with(y)
    graph.erase_node(product)
    for result in list(node.users):  # the norm's two, if it has a residual
        result.replace_all_uses_with(total)
        graph.erase_node(result)
    graph.erase_node(node)
    return True


def _fuse_silu(graph: Graph, product: Node) -> bool:
    gated, *weight_and_bias = product.args
    assert isinstance(gated, Node)
    gate_up = _silu_mul_input(gated)
    if gate_up is None or len(gated.users) > 1 or _value(gate_up).dtype != _value(gated).dtype:
        return False
    with graph.inserting_before(product):
        target = ours.engine_silu_mul_linear.default
        fused = graph.call_function(target, (gate_up, *weight_and_bias))
    fused.meta["val"] = _value(product)
    product.replace_all_uses_with(fused)
    graph.erase_node(product)  # vLLM's next pass removes the SiLU, which nothing reads now
    return True


def _silu_mul_input(node: Node) -> Node | None:
    """x, if the node is `silu(x[..., :d]) * x[..., d:]`."""
    if not _is(node, aten.mul.Tensor):
        return None
    whole = _halved(_silu_input(node.args[0]), 0)
    return whole if whole is _halved(node.args[1], 1) else None


def _halved(node: Any, half: int) -> Node | None:
    """x, if the node is that half of x's last axis."""
    if not _is(node, aten.slice.Tensor) or len(node.args) < 4:
        return None
    whole, axis, *bounds = node.args
    *leading, width = _value(whole).shape
    if axis not in (-1, len(leading)) or not all(isinstance(n, int) for n in (width, *bounds)):
        return None
    columns = range(half * width // 2, (half + 1) * width // 2)
    return whole if range(width)[slice(*bounds)] == columns else None


def _silu_input(node: Any) -> Any:
    """g, if the node is SiLU as Inductor spells it: `g / (exp(-g) + 1)`, in float32."""
    node = _uncast(node)
    if not _is(node, aten.div.Tensor):
        return None
    gate, below = node.args
    if not _is(below, aten.add.Tensor) or below.args[1] != 1:
        return None
    power = below.args[0]
    if not (_is(power, aten.exp.default) and _is(power.args[0], aten.neg.default)):
        return None
    return _uncast(gate) if power.args[0].args[0] is gate else None


def _uncast(node: Any) -> Any:
    return node.args[0] if _is(node, _CAST) else node


def _is(node: Any, target: Any) -> bool:
    return isinstance(node, Node) and node.target is target and not node.kwargs


def _value(node: Node) -> Any:
    return node.meta["val"]
