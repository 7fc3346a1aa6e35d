"""Reads other frameworks' router flags as the fields of a `RouterConfig`."""

import difflib
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from moe_jax.errors import InputError, require

Fields = dict[str, Any]


def read_flags(
    flags: Mapping[str, Any], defaults: Mapping[str, Any], without_effect: Collection[str]
) -> SimpleNamespace:
    """None means unset. An unknown flag might change the routing, so it is refused."""
    for name in flags:
        if name not in defaults and name not in without_effect:
            close = difflib.get_close_matches(name, defaults, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"unknown router flag {name!r}{hint}")
    require(flags.get("num_experts") is not None, "the flag num_experts is required")
    given = {name: value for name, value in flags.items() if value is not None}
    return SimpleNamespace(**{**defaults, **given})
