"""Finds the family, and the config.json, that describe a model."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from flax.traverse_util import flatten_dict

from moe_jax.errors import InputError
from moe_jax.hf.families import FAMILIES, family_of, model_type_of
from moe_jax.hf.families.common import Settings, shared_width, write_decoder
from moe_jax.hf.multimodal import WHOLE
from moe_jax.models.config import LayerSpec, ModelConfig
from moe_jax.routing import RouterConfig
from moe_jax.routing.selectors import SELECTORS

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
PER_LAYER = (
    *("attention", "attention_prefix", "attention_cycle", "full_layers", "router", "hash_layers"),
    *("dense_layers", "d_dense", "d_expert", "d_shared", "shared_experts", "mtp_loss"),
    *("full_attention", "recurrent", "layers_without_ffn"),
)
DRAFT_KEYS = ("num_nextn_predict_layers", "dspark_")
POSITIONS = "max_position_embeddings"
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", f"original_{POSITIONS}")


def fitting_settings(config: ModelConfig, known: Settings, positions: int = 0) -> dict[str, Any]:
    """The `known` settings, changed as little as the model needs; or the first fitting family's.

    They declare at least `positions` positions.
    """
    misses = {}
    for settings in _candidates(config, known):
        if longest := max(positions, known.get(POSITIONS) or 0, settings.get(POSITIONS) or 0):
            settings[POSITIONS] = longest
        try:
            miss = differences(config, family_of(settings).config(settings, config.mtp))
        except InputError as error:
            miss = [str(error)]
        if not miss:
            return settings
        misses[settings["model_type"]] = miss
    reasons = [
        f"\n  {name}: {'; '.join(misses[name][:4])}"
        for name in sorted(misses, key=lambda name: len(misses[name]))[:3]
    ]
    nearest = f" The nearest:{''.join(reasons)}" if reasons else ""
    raise InputError(f"no family that transformers reads has this model's architecture.{nearest}")


def _candidates(config: ModelConfig, known: Settings) -> Iterator[dict[str, Any]]:
    def written(name: str, config: ModelConfig) -> dict[str, Any]:
        own = {"model_type": name, "architectures": [FAMILIES[name].architecture]}
        return own | write_decoder(config) | FAMILIES[name].write(config)

    possible = [
        name
        for name, family in FAMILIES.items()
        if family.has_experts in (None, bool(config.router))
        and type(config.attention) is family.attention  # A subclass may compute something else.
    ]
    if "model_type" in known and (name := model_type_of(known)) in possible:
        old, new = written(name, FAMILIES[name].config(known, config.mtp)), written(name, config)
        changes = {key: value for key, value in new.items() if value != old.get(key)}
        patched = {**known, **changes, "model_type": name}
        if not changes.keys() & ROPE_KEYS:
            yield dict(patched)
        # RoPE has several spellings, and YaRN's defaults follow the declared positions.
        rope = {key: new[key] for key in ROPE_KEYS if key in new}
        yield {key: value for key, value in patched.items() if key not in ROPE_KEYS} | rope
    kept = {key: known.get(key) for key in TOKEN_IDS}  # Null, or transformers takes its own.
    kept |= {key: value for key, value in known.items() if key.startswith((*DRAFT_KEYS, WHOLE))}
    for name in possible:
        yield written(name, config) | kept


def differences(config: ModelConfig, other: ModelConfig) -> list[str]:
    """Where two models' outputs in evaluation would differ."""
    ours, theirs = _facts(config), _facts(other)
    found: dict[str, str] = {}
    for key in ours | theirs:
        a, b = ours.get(key), theirs.get(key)
        if a != b and not (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b)):
            name = ".".join(part for part in key if isinstance(part, str))
            found.setdefault(name, f"{name} is {a!r}, where it has {b!r}")
    return list(found.values())


def _facts(config: ModelConfig) -> dict[tuple[Any, ...], Any]:
    """All that decides a model's outputs in evaluation, however the config spells it."""
    facts: dict[Any, Any] = dataclasses.asdict(config)
    facts = {key: value for key, value in facts.items() if key not in PER_LAYER}
    specs = (*config.layer_specs(), *[config.mtp_spec()] * config.mtp)
    return flatten_dict(facts | {layer: _layer(config, spec) for layer, spec in enumerate(specs)})


def _layer(config: ModelConfig, spec: LayerSpec) -> dict[str, Any]:
    facts = {"attention": spec.attention.canonical()}
    facts["d_dense"] = config.d_dense if config.has_mlp(spec) else None
    if spec.router is None:
        return facts
    return facts | {
        "router": _router(spec.router),
        "d_expert": config.d_expert,
        "shared_experts * d_shared": shared_width(config),
    }


def _router(router: RouterConfig) -> dict[str, Any]:
    names = "num_experts", "top_k", "zero_experts", "score", "scale", "capacity"
    only_in_training = router.select in SELECTORS and router.selector.top_k_in_eval
    limits = router.groups and router.groups.keep < router.groups.count
    is_monotone = router.scorer.keeps_order and not limits
    return {name: getattr(router, name) for name in names} | {
        "select": "top_k" if only_in_training else router.select,
        "select_by": "score" if is_monotone else router.select_by,
        "groups": router.groups if limits else None,
        "normalize": router.normalize or router.normalize_after_drop,
        "gate_dtype": "float8" if router.gate_dtype == "float8" else "float32",
        "bias_update": "sign" if router.bias_update == "quantile" else router.bias_update,
    }
