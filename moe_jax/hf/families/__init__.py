"""A small description of each model family, by its `model_type`."""

from moe_jax.hf.families.deepseek_v4 import DEEPSEEK_V4
from moe_jax.hf.families.granitemoe import GRANITE_MOE
from moe_jax.hf.families.qwen3_moe import QWEN3_MOE

FAMILIES = {"deepseek_v4": DEEPSEEK_V4, "granitemoe": GRANITE_MOE, "qwen3_moe": QWEN3_MOE}
