"""riffle8 as a quantization method of vLLM and SGLang. `riffle8_plugins` holds the entry points."""
