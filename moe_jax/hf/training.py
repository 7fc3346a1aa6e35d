"""How a model was trained, which no family's config.json can say: its losses, noise and bias rule.

An export records these settings under a key of its own, which other readers ignore.
"""

import dataclasses
from typing import Any

from flax.traverse_util import unflatten_dict

from moe_jax.errors import require, require_choice
from moe_jax.hf.families import family_of
from moe_jax.hf.families.common import Settings
from moe_jax.hf.fit import differences
from moe_jax.models.config import ModelConfig
from moe_jax.routing import Groups
from moe_jax.routing.selectors import SELECTORS

KEY = "moe_jax_training"


def training_settings(config: ModelConfig, settings: Settings) -> dict[str, Any]:
    """What `config` has otherwise than the `settings` that fit it."""
    implied = _recordable(family_of(settings).config(settings, config.mtp))
    return {key: value for key, value in _recordable(config).items() if value != implied.get(key)}


def with_training_settings(config: ModelConfig, settings: Settings) -> ModelConfig:
    recorded = dict(settings.get(KEY) or {})
    if not config.mtp:  # transformers drops the block when it saves, and keeps this record.
        recorded.pop("mtp_loss", None)
    for key in recorded:
        require_choice(f"each key of {KEY}", key, _recordable(config))
    # Any other name would be imported.
    require_choice(f"{KEY}: router.select", recorded.get("router.select", "top_k"), SELECTORS)
    if groups := recorded.get("router.groups"):
        recorded["router.groups"] = Groups(**groups)
    trained = _replaced(config, unflatten_dict(recorded, sep="."))
    changes = differences(trained, config)
    require(not changes, f"{KEY} contradicts the other keys, so remove it: {'; '.join(changes)}")
    return trained


def _recordable(config: ModelConfig) -> dict[str, Any]:
    values = dataclasses.asdict(config)
    found = {"mtp_loss": config.mtp_loss} if config.mtp else {}
    found |= {f"router.{key}": value for key, value in (values["router"] or {}).items()}
    found.pop("router.score", None)  # It is never only for training, and could name a module.
    indexer = values["attention"].get("indexer", {})
    return found | {f"attention.indexer.{key}": value for key, value in indexer.items()}


def _replaced(config: Any, changes: dict[str, Any]) -> Any:
    inner = {
        key: _replaced(getattr(config, key), value)
        for key, value in changes.items()
        if isinstance(value, dict)
    }
    return dataclasses.replace(config, **changes | inner)
