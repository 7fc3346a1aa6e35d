"""Assembles a run config: shipped defaults, then a file, then KEY=VALUE overrides."""

import dataclasses
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from moe_jax.data.config import DataConfig
from moe_jax.data.tokenizer import Tokenizer, load_tokenizer
from moe_jax.errors import require
from moe_jax.hf import pretrained_config
from moe_jax.hf.origin import read_files
from moe_jax.models.upcycle import upcycled_config
from moe_jax.routing import RouterConfig
from moe_jax.train.config import RunConfig
from moe_jax.train.schema import attention_type, from_values, to_values, unknown_key
from moe_jax.train.yaml_text import parse_yaml, read_yaml

SHIPPED = Path(__file__).parents[1] / "configs"
SECTIONS = ["model", "data", "train", "mesh"]
TEXT_KEYS = (
    "model.pretrained",
    "data.path",
    "data.tokenizer",
    "data.chat_template",
    "data.text_key",
)
"""Taken as typed: a path such as `2024` or `notes #2.txt` is not YAML."""

Values = dict[str, Any]


def load_config(name: str | None, overrides: Sequence[str] = ()) -> tuple[RunConfig, Tokenizer]:
    """`name` is a YAML file, a shipped config, or None for the default."""
    file = {} if name is None else _read_sections(_find(name))
    changes = parse_overrides(overrides)
    given = _overlay(file, changes)
    pretrained, experts = (given.get("model", {}).get(key) for key in ("pretrained", "upcycle"))
    require(
        isinstance(pretrained, str | None), f"model.pretrained must be text, got {pretrained!r}"
    )
    require(
        experts is None or (pretrained and type(experts) is int and experts > 0),
        f"model.upcycle is a number of experts, and needs model.pretrained; got {experts!r}",
    )

    base = _read_sections(SHIPPED / ("finetune.yaml" if pretrained else "default.yaml"))
    if given.get("train", {}).get("lora") is not None:
        base = _overlay(base, _read_sections(SHIPPED / "lora.yaml"))
    if pretrained:
        if (folder := Path(pretrained).expanduser()).is_dir():  # One spelling, for resuming.
            pretrained = str(folder.resolve())
        model = pretrained_config(pretrained)
        if experts:
            model = upcycled_config(model, RouterConfig(experts, min(experts, 2), expert_loss=0.01))
        base["model"] = to_values(model)
        if name is not None and _find(name).parent == SHIPPED:
            file.pop("model", None)  # It describes the model that the checkpoint replaces.
    values = _merge(_merge(base, file), changes)
    for key in ("pretrained", "upcycle"):
        values["model"].pop(key, None)

    data = from_values(DataConfig, values.get("data", {}), "data")
    source = data.tokenizer
    if source is None and pretrained:
        has_own = read_files(pretrained, ("tokenizer.json",))
        is_byte_level = values["model"]["vocab_size"] == 256 and not has_own
        source = "bytes" if is_byte_level else pretrained
    tokenizer = load_tokenizer(source or "bytes", data.chat_template)
    if values["model"].get("vocab_size") is None:
        values["model"]["vocab_size"] = tokenizer.vocab_size
    values |= {"data": to_values(data), "pretrained": pretrained, "upcycled": bool(experts)}
    return from_values(RunConfig, values), tokenizer


def override(config: RunConfig, overrides: Sequence[str]) -> RunConfig:
    return from_values(RunConfig, _merge(to_values(config), parse_overrides(overrides)))


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def parse_overrides(overrides: Sequence[str]) -> Values:
    def parse(argument: str) -> Values:
        key, equals, text = argument.partition("=")
        require(equals and key, f"expected KEY=VALUE, got {argument!r}")
        value: Any = text if key in TEXT_KEYS and text != "null" else parse_yaml(text, key)
        return _checked(reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value))

    return reduce(_overlay, map(parse, overrides), {})


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped = shipped_names()
    require(name in shipped, f"{name} is no file and no shipped config ({', '.join(shipped)})")
    return SHIPPED / f"{name}.yaml"


def _read_sections(path: Path) -> Values:
    values = read_yaml(path)
    require(isinstance(values, dict | None), f"{path} must hold the sections {', '.join(SECTIONS)}")
    return _checked(
        {name: section for name, section in (values or {}).items() if section is not None}
    )


def _checked(values: Values) -> Values:
    for name, section in values.items():
        if name not in SECTIONS:
            raise unknown_key("", name, SECTIONS)
        require(isinstance(section, dict), f"{name} must be a mapping of keys to values")
    return values


def _overlay(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _overlay(base.get(key), value) for key, value in changes.items()}


def _merge(base: Values, changes: Values) -> Values:
    """An overlay, except that a router preset or another family of attention starts afresh."""
    model, new = dict(base.get("model", {})), dict(changes.get("model", {}))
    if isinstance(router := new.get("router"), dict) and "preset" in router:
        model["router"] = dataclasses.asdict(RouterConfig.preset(router["preset"]))
        new["router"] = {key: value for key, value in router.items() if key != "preset"}
    old_attention, attention = model.get("attention"), new.get("attention")
    names_kind = (
        isinstance(old_attention, dict) and isinstance(attention, dict) and "kind" in attention
    )
    if names_kind and attention_type(model["attention"]) is not attention_type(new["attention"]):
        del model["attention"]
    return _overlay(base | {"model": model}, changes | {"model": new})
