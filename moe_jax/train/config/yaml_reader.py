"""Reads YAML 1.2, in which 1e-3 is a number and a repeated key is an error."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from moe_jax.errors import InputError, require

MAX_BYTES = 2**16
MAX_VALUES = 10_000
MAX_DEPTH = 32


def read_yaml(path: Path) -> Any:
    with path.open("rb") as stream:
        text = stream.read(MAX_BYTES + 1)
    require(
        len(text) <= MAX_BYTES,
        f"{path} is larger than the {MAX_BYTES:,} bytes that a config may have; "
        "if it is data, write data.path= before it",
    )
    return parse_yaml(text, str(path))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        document = YAML(typ="safe", pure=True).load(text)
    except RecursionError as error:
        raise InputError(f"{origin} is nested more than {MAX_DEPTH} deep") from error
    except Exception as error:  # A key or a tag that cannot be built raises what Python does.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        reason = getattr(error, "problem", None) or f"this is not valid YAML ({error})"
        raise InputError(f"{origin}{line}: {reason}") from error
    require_plain(document, origin)
    return document


def require_plain(document: Any, origin: str) -> None:
    """Small and shallow, with names as keys. Aliases let a short text stand for an endless one."""
    values, deepest = [(document, 0)], 0
    for value, deepest in values:
        if isinstance(value, dict):
            require(
                all(isinstance(key, str) for key in value), f"{origin} has a key that is no name"
            )
            value = list(value.values())
        if isinstance(value, list | tuple):
            values += [(inner, deepest + 1) for inner in value]
        require(len(values) <= MAX_VALUES, f"{origin} expands to more than {MAX_VALUES:,} values")
        require(
            not isinstance(value, int) or value.bit_length() <= 64,
            f"{origin} has an integer of more than 64 bits",
        )
    require(deepest <= MAX_DEPTH, f"{origin} is nested more than {MAX_DEPTH} deep")
