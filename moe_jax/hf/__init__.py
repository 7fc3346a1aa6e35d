"""Hugging Face checkpoints."""

from moe_jax.hf.load import load_pretrained, pretrained_config

__all__ = ["load_pretrained", "pretrained_config"]
