"""Running transformers models through fused kernels."""
