"""A small description of each model family, by its `model_type`."""

import difflib

from moe_jax.errors import InputError
from moe_jax.hf.families.common import Family, Settings
from moe_jax.hf.families.deepseek import DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE_LITE
from moe_jax.hf.families.deepseek_v4 import DEEPSEEK_V4
from moe_jax.hf.families.deepseek_v41 import DEEPSEEK_V41
from moe_jax.hf.families.dots1 import DOTS1
from moe_jax.hf.families.dsa import DEEPSEEK_V32, GLM_MOE_DSA, HY_V4
from moe_jax.hf.families.ernie import ERNIE4_5_MOE
from moe_jax.hf.families.exaone import EXAONE_MOE
from moe_jax.hf.families.gemma4 import GEMMA4_TEXT
from moe_jax.hf.families.glm4_moe import GLM4_MOE
from moe_jax.hf.families.glm5_next import GLM5_NEXT
from moe_jax.hf.families.gpt_oss import GPT_OSS
from moe_jax.hf.families.granitemoe import GRANITE_MOE, GRANITE_MOE_SHARED
from moe_jax.hf.families.granitemoehybrid import GRANITE_MOE_HYBRID
from moe_jax.hf.families.hy_v3 import HY_V3
from moe_jax.hf.families.kimi_linear import KIMI_LINEAR
from moe_jax.hf.families.llama import LLAMA
from moe_jax.hf.families.longcat import LONGCAT_FLASH
from moe_jax.hf.families.mimo import MIMO_V2_FLASH
from moe_jax.hf.families.minimax import MINIMAX_M2
from moe_jax.hf.families.mixtral import MIXTRAL
from moe_jax.hf.families.nemotron_h import NEMOTRON_H
from moe_jax.hf.families.olmoe import OLMOE
from moe_jax.hf.families.phimoe import PHIMOE
from moe_jax.hf.families.qwen import QWEN2_MOE, QWEN3_MOE
from moe_jax.hf.families.qwen_hybrid import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from moe_jax.hf.multimodal import WHOLE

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
    "deepseek_v41_text": DEEPSEEK_V41,
    "granitemoeshared": GRANITE_MOE_SHARED,
    "minimax_m2": MINIMAX_M2,
    "glm4_moe_lite": GLM4_MOE_LITE,
    "dots1": DOTS1,
    "hy_v3": HY_V3,
    "gemma4_text": GEMMA4_TEXT,
    "mimo_v2_flash": MIMO_V2_FLASH,
    "longcat_flash": LONGCAT_FLASH,
    "ernie4_5_moe": ERNIE4_5_MOE,
    "exaone_moe": EXAONE_MOE,
    "deepseek_v32": DEEPSEEK_V32,
    "glm_moe_dsa": GLM_MOE_DSA,
    "hy_v4": HY_V4,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_text": QWEN3_5,
    "granitemoehybrid": GRANITE_MOE_HYBRID,
    "nemotron_h": NEMOTRON_H,
    "kimi_linear": KIMI_LINEAR,
    "phimoe": PHIMOE,
    "glm5_next_text": GLM5_NEXT,
}
ALIASES = {
    "deepseek_v41": "deepseek_v41_text",
    "kimi_k2": "deepseek_v3",
    "kimi_k25_text": "deepseek_v3",
}
"""Other names for one of those. A `text_config` without a name is its model's, with `_text`."""


def model_type_of(settings: Settings) -> str:
    name, known = settings.get("model_type"), sorted(FAMILIES | ALIASES)
    if not isinstance(name, str) or name not in known:
        (nearest,) = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0)
        raise InputError(
            f"{'text_config.' * (WHOLE in settings)}model_type {name!r} is not supported. "
            f"The nearest is {nearest!r}, and the others are "
            f"{', '.join(other for other in known if other != nearest)}"
        )
    return ALIASES.get(name) or name


def family_of(settings: Settings) -> Family:
    return FAMILIES[model_type_of(settings)]
