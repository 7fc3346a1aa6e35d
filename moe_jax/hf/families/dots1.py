"""rednote's dots.llm1: Qwen3's attention and DeepSeek-V3's experts."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import read_attention, write_attention
from moe_jax.models.config import ModelConfig


def _read(settings: common.Settings) -> ModelConfig:
    types = settings.get("layer_types") or [
        "full_attention" if layer < settings["max_window_layers"] else "sliding_attention"
        for layer in range(settings["num_hidden_layers"])
    ]
    window = settings["sliding_window"] if "sliding_attention" in types else None
    return common.read_decoder(
        settings,
        attention=read_attention(settings, qk_norm=True, window=window),
        full_layers=common.read_full_layers(types, settings) if window else (),
        **common.read_sigmoid_moe(settings),
    )


def _write(config: Any) -> dict[str, Any]:
    return {
        **write_attention(config.attention),
        **common.write_deepseek_moe(config),
        "sliding_window": config.attention.window,
        "layer_types": common.write_layer_types(config),
    }


DOTS1 = common.Family(
    architecture="Dots1ForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 32,
        "norm_topk_prob": False,
        "sliding_window": 4096,
        "max_window_layers": 62,
    },
    block_tensors={**common.ATTENTION_TENSORS, **common.FFN_TENSORS},
)
