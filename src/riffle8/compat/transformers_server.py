"""What `transformers serve` has no option for: any quantization config, and sampling on request."""

import functools
from typing import Any

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager, utils

PAGE_TOKENS = 256  # in a block of its cache, by default

# Newer releases load in another process, to which they send a pickle of their ModelLoader.
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_Loader: Any = getattr(model_manager, _LOADER)
_HAS_SETTINGS_BY_REQUEST = _LOADER == "ModelLoader"
_USUAL_TOP_K = 50  # transformers' own default


class QuantizingLoader(_Loader):
    def __init__(self, *args: Any, quantization: Any, **kwargs: Any) -> None:
        self._quantization_config = quantization  # first, as older releases load in `__init__`
        super().__init__(*args, **kwargs)

    def get_quantization_config(self) -> Any:
        return self._quantization_config

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> Any:
        model, processor = super().load_model_and_processor(*args, **kwargs)
        if _HAS_SETTINGS_BY_REQUEST:
            _allow_every_sampling_setting(model.generation_config)
            _refuse_stop_strings()
        return model, processor


def _allow_every_sampling_setting(settings: Any) -> None:
    """A batch has only those that the model's own settings switch on, whatever a request asks."""
    settings.do_sample, settings.top_k = True, settings.top_k or _USUAL_TOP_K
    for name in ("temperature", "top_p"):
        if getattr(settings, name) in (None, 1):
            setattr(settings, name, 1 - 1e-6)


@functools.cache
def _refuse_stop_strings() -> None:
    """Continuous batching would drop them without a word."""
    build = utils.CBGenerateRunner._build_continuous_batching_kwargs

    def build_checked(runner: Any, options: dict[str, Any]) -> Any:
        if options.get("stop_strings"):
            raise ValueError("continuous batching does not support `stop`; cut the answer yourself")
        return build(runner, options)

    utils.CBGenerateRunner._build_continuous_batching_kwargs = build_checked


@functools.cache
def _sample_when_asked() -> None:
    """A model whose own settings are greedy would stay so at any temperature."""
    build = utils.BaseHandler._build_generation_kwargs

    def build_sampling(handler: Any, body: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        options = build(handler, body, *args, **kwargs)
        return options | {"do_sample": True} if body.get("temperature") else options

    utils.BaseHandler._build_generation_kwargs = build_sampling


def serve_quantized(quantization_config: Any, **options: Any) -> None:
    if _HAS_SETTINGS_BY_REQUEST:
        _sample_when_asked()
    setattr(model_manager, _LOADER, QuantizingLoader)
    server = Serve.__new__(Serve)  # its `__init__` serves, and Ctrl-C leaves that by an exception
    try:
        server.__init__(quantization=quantization_config, **options)
    finally:
        setattr(model_manager, _LOADER, _Loader)
        # Older releases batch in a thread, which would keep the process alive.
        if (state := getattr(server, "_generation_state", None)) is not None:
            state.shutdown()
