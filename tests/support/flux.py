"""A Flux pipeline with random weights, small enough to run in a test."""

import diffusers
import torch
import transformers

from tests.support.text_models import write_marking_tokenizer


def tiny_transformer():
    return diffusers.FluxTransformer2DModel(
        patch_size=1,
        in_channels=16,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        axes_dims_rope=(8, 12, 12),
    ).eval()


def write_pipeline(folder):
    write_marking_tokenizer(folder / "tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder / "tokenizer", pad_token="w0", model_max_length=16
    )
    clip = transformers.CLIPTextConfig(
        vocab_size=211,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16,
        bos_token_id=1,
        eos_token_id=3,
    )
    t5 = transformers.T5Config(
        vocab_size=211, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=2
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), latent_channels=4, norm_num_groups=2, shift_factor=0.1
    )
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=tokenizer,
        transformer=tiny_transformer(),
    ).save_pretrained(folder)


def draw(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        "w10 w11 w12",
        height=16,
        width=16,
        num_inference_steps=2,
        max_sequence_length=16,
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
    ).images.cpu()
