"""The layers that stay in floats for the part that they play in a model."""

from torch import nn

from riffle8.compat.modules import own_children

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
HEAD_NAMES = ("classifier", "classification_head", "score", "qa_outputs")


def kept_layers(model: nn.Module, *, head: bool = False) -> dict[nn.Module, str]:
    """Each with what it is. `head` asks for the heads to be converted after all."""
    kept = dict.fromkeys(_routers(model), "an expert router")
    if not head:
        kept |= dict.fromkeys(task_heads(model), "a task head")
        kept |= dict.fromkeys(output_heads(model), "the output head")
    return kept | dict.fromkeys(_adapters(model), "an adapter")


def output_heads(model: nn.Module) -> set[nn.Module]:
    """The output head of the model, and of any model that it wraps."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return {head for getter in getters if callable(getter) and (head := getter()) is not None}


def task_heads(model: nn.Module) -> set[nn.Module]:
    """What a transformers model puts on top of its base model. It is small, and often trained."""
    heads: set[nn.Module] = set()
    for module in filter(is_transformers_model, model.modules()):
        base = own_children(module).get(str(module.base_model_prefix))
        for name, child in module.named_children():
            is_on_top = name in HEAD_NAMES or (base is not None and child is not base)
            if is_on_top and not any(map(_is_part_of_a_network, child.modules())):
                heads.update(child.modules())
    return heads


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def is_diffusers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "register_to_config") and hasattr(module, "save_pretrained")


def is_adapted(module: nn.Module) -> bool:
    """Whether it is one of peft's wrappers, around a layer or around a copy that trains."""
    return not own_children(module).keys().isdisjoint(("base_layer", "modules_to_save"))


def _is_part_of_a_network(module: nn.Module) -> bool:
    """A second tower or a decoder also stands beside the base model, but is no head."""
    return is_transformers_model(module) or "Attention" in type(module).__name__


def _routers(model: nn.Module) -> set[nn.Module]:
    """Rounding in an expert router would send tokens to other experts."""
    routers: set[nn.Module] = set()
    for module in model.modules():
        children = dict(module.named_children())
        if type(module).__name__.endswith("Router"):
            routers.update(module.modules())
        elif "experts" in children:
            for name in children.keys() & ROUTER_NAMES:
                routers.update(children[name].modules())
    return routers


def _adapters(model: nn.Module) -> set[nn.Module]:
    return {
        layer
        for wrapper in filter(is_adapted, model.modules())
        for name, child in wrapper.named_children()
        if name != "base_layer"
        for layer in child.modules()
    }
