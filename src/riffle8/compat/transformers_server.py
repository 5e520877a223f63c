"""Giving `transformers serve` a quantization config, where its own option takes only two names."""

from typing import Any

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

PAGE_TOKENS = 256  # in a block of its cache, by default

# Newer releases load in another process, to which they send a pickle of their ModelLoader.
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_Loader: Any = getattr(model_manager, _LOADER)


class QuantizingLoader(_Loader):
    def __init__(self, *args: Any, quantization: Any, **kwargs: Any) -> None:
        self._quantization_config = quantization  # first, as older releases load in `__init__`
        super().__init__(*args, **kwargs)

    def get_quantization_config(self) -> Any:
        return self._quantization_config


def serve_quantized(quantization_config: Any, **options: Any) -> None:
    setattr(model_manager, _LOADER, QuantizingLoader)
    server = Serve.__new__(Serve)  # its `__init__` serves, and Ctrl-C leaves that by an exception
    try:
        server.__init__(quantization=quantization_config, **options)
    finally:
        setattr(model_manager, _LOADER, _Loader)
        # Older releases batch in a thread, which would keep the process alive.
        if (state := getattr(server, "_generation_state", None)) is not None:
            state.shutdown()
