"""Hugging Face checkpoints."""

from moe_jax.hf.load import load_pretrained, pretrained_config
from moe_jax.hf.save import save_pretrained

__all__ = ["load_pretrained", "pretrained_config", "save_pretrained"]
