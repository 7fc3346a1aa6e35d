"""A small description of each model family, by its `model_type`."""

from typing import Any

from moe_jax.errors import require_choice
from moe_jax.hf.families.common import Family, Settings
from moe_jax.hf.families.deepseek import DEEPSEEK_V2, DEEPSEEK_V3
from moe_jax.hf.families.deepseek_v4 import DEEPSEEK_V4
from moe_jax.hf.families.glm4_moe import GLM4_MOE
from moe_jax.hf.families.gpt_oss import GPT_OSS
from moe_jax.hf.families.granitemoe import GRANITE_MOE
from moe_jax.hf.families.llama import LLAMA
from moe_jax.hf.families.mixtral import MIXTRAL
from moe_jax.hf.families.olmoe import OLMOE
from moe_jax.hf.families.qwen import QWEN2_MOE, QWEN3_MOE

# An export takes the first that fits.
FAMILIES = {
    "llama": LLAMA,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
    "qwen2_moe": QWEN2_MOE,
    "olmoe": OLMOE,
    "granitemoe": GRANITE_MOE,
    "glm4_moe": GLM4_MOE,
    "gpt_oss": GPT_OSS,
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v4": DEEPSEEK_V4,
}
ALIASES = {"kimi_k2": "deepseek_v3"}
"""Publishers' own names for one of those, which transformers reads only with their code."""


def model_type_of(settings: Settings) -> str:
    name: Any = settings.get("model_type")
    require_choice("model_type", name, FAMILIES | ALIASES)
    return ALIASES.get(name) or name


def family_of(settings: Settings) -> Family:
    return FAMILIES[model_type_of(settings)]
