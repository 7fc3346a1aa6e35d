"""Assembles a run config: the defaults or a run's own, then a file, then KEY=VALUE overrides."""

import dataclasses
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from moe_jax.data.config import DataConfig
from moe_jax.data.tokenizer import Tokenizer, load_tokenizer
from moe_jax.errors import require
from moe_jax.hf.files import resolve_revision
from moe_jax.hf.origin import read_files
from moe_jax.hf.settings import pretrained_config, pretrained_settings
from moe_jax.models.upcycle import upcycled_config
from moe_jax.routing import RouterConfig
from moe_jax.train.config import MeshConfig, RunConfig
from moe_jax.train.run_folder import RunFolder
from moe_jax.train.schema import attention_type, checked_value, from_values, to_values, unknown_key
from moe_jax.train.yaml_text import parse_yaml, read_yaml, require_plain

SHIPPED = Path(__file__).parents[1] / "configs"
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
    values = _new_values(name, *_read_given(name, overrides, needs_data), platform)
    if needs_data and values["data"]["path"] is None:
        pretrained = values["pretrained"]
        require(not pretrained, f"give data.path=, the data to train {pretrained} on")
    tokenizer = _tokenizer_of(values)
    if values["model"].get("vocab_size") is None:
        values["model"]["vocab_size"] = tokenizer.vocab_size
    return from_values(RunConfig, values), tokenizer


def load_architecture(name: str | None, overrides: Sequence[str], *, platform: str) -> RunConfig:
    """`load_config`, but it reads a tokenizer only if nothing else gives the vocabulary's size."""
    values = _new_values(name, *_read_given(name, overrides, needs_data=False), platform)
    if values["model"].get("vocab_size") is None:
        values["model"]["vocab_size"] = _tokenizer_of(values).vocab_size
    return from_values(RunConfig, values)


def resumed_config(
    run: RunFolder, name: str | None, overrides: Sequence[str]
) -> tuple[RunConfig, Tokenizer]:
    """The run's own config, but for the keys that the user gives. It needs no pretrained files.

    Any mesh key replaces the whole mesh.
    """
    stored, (file, changes) = run.config(), _read_given(name, overrides, needs_data=True)
    if _is_shipped(name):  # It says which kind of run this is. Its other keys are only defaults.
        kind: Values = {"train": {"lora": {}}} if "lora" in file.get("train", {}) else {}
        file = kind if stored.pretrained else kind | {"model": file.get("model", {})}
    given, values = _overlay(file, changes), to_values(stored)
    if "mesh" in given:
        values["mesh"] = {}
    own = {"model": {"pretrained": stored.pretrained}}
    pretrained, revision, experts = _starting_point(_overlay(own, given))
    if not _is_starting_point(run, pretrained):
        values["pretrained"] = pretrained
    elif pretrained and revision not in (None, stored.revision_name):  # A branch may have moved.
        values["revision"] = resolve_revision(pretrained, revision)
    if experts:
        values = _overlay(values, {"upcycled": True, "model": {"router": {"num_experts": experts}}})
    values = _merge(_merge(values, file), changes)
    if values["model"]["vocab_size"] is None:
        values["model"]["vocab_size"] = stored.model.vocab_size
    config = from_values(RunConfig, values)

    def is_read_again(key: str) -> bool:
        source = given.get("data", {}).get(key)
        return bool(source) and (
            source != getattr(stored.data, key) or Path(source).expanduser().exists()
        )

    tokenizer = run.tokenizer()
    if is_read_again("tokenizer") or is_read_again("chat_template"):
        kept = str(run.tokenizer_files) if tokenizer.model else "bytes"
        source = config.data.tokenizer if is_read_again("tokenizer") else None
        tokenizer = load_tokenizer(source or kept, config.data.chat_template)
    return config, tokenizer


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
    given = _overlay(*_read_given(name, overrides, needs_data=False))
    if not resumes and "dtype" not in given.get("train", {}):
        return override(config, [f"train.dtype={_default_dtype(platform)}"])
    if resumes and "mesh" not in given and config.mesh.devices > devices:
        return dataclasses.replace(config, mesh=MeshConfig())
    return config


def override(config: RunConfig, overrides: Sequence[str]) -> RunConfig:
    return from_values(RunConfig, _merge(to_values(config), parse_overrides(overrides)))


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

    return reduce(_overlay, map(parse, overrides), {})


def _new_values(name: str | None, file: Values, changes: Values, platform: str) -> Values:
    given = _overlay(file, changes)
    pretrained, revision, experts = _starting_point(given)
    commit = resolve_revision(pretrained, revision) if pretrained else None

    base = _read_sections(SHIPPED / ("finetune.yaml" if pretrained else "default.yaml"))
    if given.get("train", {}).get("lora") is not None:
        base = _overlay(base, _read_sections(SHIPPED / "lora.yaml"))
    base["train"]["dtype"] = _default_dtype(platform)
    if pretrained:
        if (folder := Path(pretrained).expanduser()).is_dir():  # One spelling, for resuming.
            pretrained = str(folder.resolve())
        model = pretrained_config(pretrained, commit)
        if experts:
            model = upcycled_config(model, RouterConfig(experts, min(experts, 2), expert_loss=0.01))
        base["model"] = to_values(model)
        if _is_shipped(name):
            file.pop("model", None)  # It describes the model that the checkpoint replaces.
    values = _merge(_merge(base, file), changes)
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


def _read_given(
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


def _starting_point(given: Values) -> tuple[str | None, str | None, int | None]:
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


def _is_starting_point(run: RunFolder, source: str | None) -> bool:
    """Whether `source` is the checkpoint that the run started from, in its old place or a new."""
    first = run.config().pretrained
    if source is None or first is None:
        return source == first
    if first in (source, str(Path(source).expanduser().resolve())):
        return True
    has_moved = Path(first).is_absolute() and not Path(first).exists()
    return has_moved and pretrained_settings(source) == run.pretrained_settings()


def _is_shipped(name: str | None) -> bool:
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


def _overlay(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _overlay(base.get(key), value) for key, value in changes.items()}


def _merge(base: Values, changes: Values) -> Values:
    """An overlay, except that a router preset or another family of attention starts afresh."""
    model = dict(base.get("model", {}))
    new = {key: x for key, x in changes.get("model", {}).items() if key not in STARTING_POINT}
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
