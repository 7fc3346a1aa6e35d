"""Assembles a run config: the defaults or a run's own, then a file, then KEY=VALUE overrides."""

import dataclasses
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from moe_jax.data.config import DataConfig
from moe_jax.data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from moe_jax.errors import require
from moe_jax.hf.files import resolve_revision
from moe_jax.hf.origin import read_files
from moe_jax.hf.settings import pretrained_config
from moe_jax.models.config import ModelConfig
from moe_jax.models.upcycle import upcycled_config
from moe_jax.routing import RouterConfig
from moe_jax.train.config.schema import (
    checked_value,
    config_type,
    field_types,
    from_values,
    to_values,
    unknown_key,
)
from moe_jax.train.config.sections import MeshConfig, RunConfig
from moe_jax.train.config.yaml_reader import parse_yaml, read_yaml, require_plain

SHIPPED = Path(__file__).parents[2] / "configs"
"""In a checkout, a link to `configs/` at the top. The wheel holds the files themselves."""
SECTIONS = ["model", "data", "train", "mesh"]
STARTING_POINT = {"pretrained": str, "revision": str, "upcycle": int}
"""The `model` keys that are no fields of `ModelConfig`."""
TEXT_KEYS = (
    "model.pretrained",
    "model.revision",
    "data.path",
    "data.tokenizer",
    "data.chat_template",
    "data.text_key",
)
"""Taken as typed: a path such as `2024` or `notes #2.txt` is not YAML."""

Values = dict[str, Any]


def load_config(
    name: str | None,
    overrides: Sequence[str] = (),
    *,
    platform: str = "cpu",
    needs_data: bool = False,
) -> tuple[RunConfig, Tokenizer]:
    """The config of a new run.

    Args:
        name: a YAML file, a shipped config, or None for the default.
        platform: where it would train. On any but "cpu", the default dtype is bfloat16.
        needs_data: refuse a run that names no data, unless it is a demonstration from scratch.
    """
    values = _new_values(name, *read_given(name, overrides, needs_data), platform)
    if needs_data and values["data"]["path"] is None:
        pretrained = values["pretrained"]
        require(not pretrained, f"give data.path=, the data to train {pretrained} on")
    tokenizer = _tokenizer_of(values)
    if values["model"].get("vocab_size") is None:
        values["model"]["vocab_size"] = tokenizer.vocab_size
    return from_values(RunConfig, values), tokenizer


def load_architecture(name: str | None, overrides: Sequence[str], *, platform: str) -> RunConfig:
    """`load_config`, but it reads a tokenizer only if nothing else gives the vocabulary's size."""
    values = _new_values(name, *read_given(name, overrides, needs_data=False), platform)
    if values["model"].get("vocab_size") is None:
        values["model"]["vocab_size"] = _tokenizer_of(values).vocab_size
    return from_values(RunConfig, values)


def fit_to_devices(
    config: RunConfig,
    name: str | None,
    overrides: Sequence[str],
    *,
    resumes: bool,
    platform: str,
    devices: int,
) -> RunConfig:
    """Settles what the user left open, once the devices are known.

    A new run gets the platform's dtype. A resumed one whose mesh is too large gets one device.
    """
    given = overlay(*read_given(name, overrides, needs_data=False))
    if not resumes and "dtype" not in given.get("train", {}):
        return override(config, [f"train.dtype={_default_dtype(platform)}"])
    if resumes and "mesh" not in given and config.mesh.devices > devices:
        return dataclasses.replace(config, mesh=MeshConfig())
    return config


def override(config: RunConfig, overrides: Sequence[str]) -> RunConfig:
    return from_values(RunConfig, merge(to_values(config), parse_overrides(overrides)))


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def parse_overrides(overrides: Sequence[str]) -> Values:
    def parse(argument: str) -> Values:
        key, equals, text = argument.partition("=")
        require(equals and key, f"expected KEY=VALUE, got {argument!r}")
        value: Any = text if key in TEXT_KEYS and text != "null" else parse_yaml(text, key)
        nested = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
        require_plain(nested, key)
        return _checked(nested)

    return reduce(overlay, map(parse, overrides), {})


def _new_values(name: str | None, file: Values, changes: Values, platform: str) -> Values:
    given = overlay(file, changes)
    pretrained, revision, experts = starting_point(given)
    commit = resolve_revision(pretrained, revision) if pretrained else None

    base = _read_sections(SHIPPED / ("finetune.yaml" if pretrained else "default.yaml"))
    if given.get("train", {}).get("lora") is not None:
        base = overlay(base, _read_sections(SHIPPED / "lora.yaml"))
    base["train"]["dtype"] = _default_dtype(platform)
    if pretrained:
        if (folder := Path(pretrained).expanduser()).is_dir():  # One spelling, for resuming.
            pretrained = str(folder.resolve())
        model = pretrained_config(pretrained, commit)
        if experts:
            model = upcycled_config(model, RouterConfig(experts, min(experts, 2), expert_loss=0.01))
        base["model"] = to_values(model)
        if is_shipped(name):
            file.pop("model", None)  # It describes the model that the checkpoint replaces.
    values = merge(merge(base, file), changes)
    data = to_values(from_values(DataConfig, values.get("data", {}), "data"))
    values |= {"pretrained": pretrained, "revision": commit, "revision_name": revision}
    return values | {"data": data, "upcycled": bool(experts)}


def _default_dtype(platform: str) -> str:
    return "float32" if platform == "cpu" else "bfloat16"


def _tokenizer_of(values: Values) -> Tokenizer:
    source, pretrained = values["data"]["tokenizer"], values["pretrained"]
    if source is None and pretrained:
        has_own = read_files(pretrained, ("tokenizer.json",), values["revision"])
        is_byte_level = values["model"]["vocab_size"] == 256 and not has_own
        source = "bytes" if is_byte_level else pretrained
    revision = values["revision"] if source == pretrained else None
    return load_tokenizer(source or "bytes", values["data"]["chat_template"], revision)


def read_given(
    name: str | None, overrides: Sequence[str], needs_data: bool
) -> tuple[Values, Values]:
    """The file's values and the command line's. A source that is left blank is not the default."""
    file, changes = {} if name is None else _read_sections(_find(name)), parse_overrides(overrides)
    for section, key in [
        ("model", "pretrained"),
        ("model", "revision"),
        *[("data", "path")] * needs_data,
    ]:
        value = changes.get(section, {}).get(key, file.get(section, {}).get(key, ...))
        is_blank = value == "" or (value is None and key not in changes.get(section, {}))
        require(not is_blank, f"{section}.{key} is empty; give it a value, or leave the key out")
    return file, changes


def starting_point(given: Values) -> tuple[str | None, str | None, int | None]:
    pretrained, revision, experts = (
        checked_value(kind | None, given.get("model", {}).get(key), f"model.{key}")
        for key, kind in STARTING_POINT.items()
    )
    require(pretrained or revision is None, "model.revision needs model.pretrained")
    require(
        experts is None or (pretrained and experts > 0),
        f"model.upcycle is a number of experts, and needs model.pretrained; got {experts!r}",
    )
    return pretrained, revision, experts


def is_shipped(name: str | None) -> bool:
    return name is not None and _find(name).parent == SHIPPED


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


def overlay(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: overlay(base.get(key), value) for key, value in changes.items()}


def merge(base: Values, changes: Values) -> Values:
    """An overlay, except that a router preset or another kind of layer starts afresh."""
    model = dict(base.get("model", {}))
    new = {key: x for key, x in changes.get("model", {}).items() if key not in STARTING_POINT}
    if isinstance(router := new.get("router"), dict) and "preset" in router:
        model["router"] = dataclasses.asdict(RouterConfig.preset(router["preset"]))
        new["router"] = {key: value for key, value in router.items() if key != "preset"}
    for name, hint in field_types(ModelConfig).items():
        if isinstance(values := new.get(name), dict) and "kind" in values and model.get(name):
            before, after = (config_type(hint, x[name], f"model.{name}") for x in (model, new))
            if before is not after:
                del model[name]
    return overlay(base | {"model": model}, changes | {"model": new})
