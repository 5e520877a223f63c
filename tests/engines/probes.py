"""Functions that look at the model in an engine's worker. None imports riffle8 before it runs."""

import sys

_launched = set()


def imports_riffle8(_model):
    return "riffle8" in sys.modules


def watch_kernels(_model):
    from riffle8.ops.choice import Choice

    def noting_launches(choice, name):
        if name == "launch":
            _launched.add(choice.kernel)
        return object.__getattribute__(choice, name)

    Choice.__getattribute__ = noting_launches
    _launched.clear()


def launched_kernels(_model):
    """Since `watch_kernels`."""
    return set(_launched)


def _packed(model):
    import riffle8 as r8

    found = model.named_parameters()
    return {name: each for name, each in found if isinstance(each, r8.PackedTensor)}


def packed_weights(model):
    """By name, with nothing of the engine's attached."""
    return {
        name.replace("routed_experts.", ""): w.detach().cpu() for name, w in _packed(model).items()
    }


def addresses(model):
    return [(w.packed.data_ptr(), w.scale.data_ptr()) for w in _packed(model).values()]
