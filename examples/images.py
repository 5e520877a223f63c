"""Draw an image with a Flux pipeline whose two large models are 8-bit."""

import argparse

import torch
from diffusers import FluxPipeline
from diffusers.quantizers import PipelineQuantizationConfig

import riffle8 as r8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="the image file to write")
parser.add_argument("--model", default="black-forest-labs/FLUX.1-schnell")
parser.add_argument("--prompt", default="A shallow stream running over stones")
parser.add_argument("--size", type=int, default=1024)
options = parser.parse_args()

config = r8.Riffle8Config("fp8" if torch.cuda.is_available() else "int8")
pipeline = FluxPipeline.from_pretrained(
    options.model,
    torch_dtype=torch.bfloat16,
    quantization_config=PipelineQuantizationConfig(
        quant_mapping={"transformer": config, "text_encoder_2": config}
    ),
)
if torch.cuda.is_available():
    pipeline.enable_model_cpu_offload()  # or pipeline.to("cuda"), if it all fits

size = {"height": options.size, "width": options.size}
result = pipeline(options.prompt, num_inference_steps=4, max_sequence_length=256, **size)
result.images[0].save(options.output)
