"""A program for Diffusers: one training step of small seeded models, on each way of attending."""

import sys

import torch
from diffusers import FluxTransformer2DModel, UNet2DConditionModel
from diffusers.models.attention_processor import XFormersAttnProcessor
from diffusers.utils import is_xformers_available

from rapt.compat import _count


def step(model, **inputs):
    out = model(**inputs).sample
    out.square().mean().backward()
    return out.detach(), {name: x.grad for name, x in model.named_parameters()}


def enable_xformers_if_installed(model):
    if is_xformers_available():
        model.enable_xformers_memory_efficient_attention()


def flux(backend, *, is_padded=False):
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    if backend == "any":
        enable_xformers_if_installed(model)
    else:
        model.set_attention_backend(backend)
    exists = torch.arange(17) < torch.tensor([[17], [11]])
    return step(
        model,
        hidden_states=torch.randn(2, 12, 4),
        encoder_hidden_states=torch.randn(2, 5, 8),
        pooled_projections=torch.randn(2, 8),
        timestep=torch.rand(2),
        img_ids=torch.randn(12, 3),
        txt_ids=torch.randn(5, 3),
        joint_attention_kwargs={"attention_mask": exists} if is_padded else None,
    )


def unet(processor=None):
    torch.manual_seed(0)
    model = UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["UpBlock2D"],
        block_out_channels=[16],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    if processor is None:
        enable_xformers_if_installed(model)
    else:
        model.set_attn_processor(processor)
    return step(
        model,
        sample=torch.randn(2, 4, 4, 4),
        timestep=3,
        encoder_hidden_states=torch.randn(2, 5, 8),
        encoder_attention_mask=(torch.arange(5) < torch.tensor([[5], [3]])).long(),
    )


def counted(run, *arguments, **options):
    """The results, and how many calls each drop-in served."""
    before = _count.counts()
    results = run(*arguments, **options)
    return results, {
        name: n - before[name] for name, n in _count.counts().items() if n > before[name]
    }


if __name__ == "__main__":
    assert is_xformers_available()
    runs = {name: counted(flux, name) for name in ("any", "flash", "_flash_3")}
    for name in ("native", "flash_varlen", "_flash_varlen_3", "xformers"):
        runs[name] = counted(flux, name)
        runs[f"{name}, padded"] = counted(flux, name, is_padded=True)
    runs["unet"] = counted(unet)
    # This is what enable_xformers_memory_efficient_attention sets, once it has found a GPU.
    runs["unet, xformers"] = counted(unet, XFormersAttnProcessor())
    torch.save(runs, sys.argv[1])
