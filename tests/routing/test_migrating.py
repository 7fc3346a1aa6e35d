"""Each row of the page for MaxText's and Megatron's users is a run config that loads."""

import re
from functools import reduce
from pathlib import Path

import yaml

from moe_jax.train.config.load import load_architecture
from moe_jax.train.config.schema import to_values

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text("utf-8")


def test_our_settings_load_as_they_are_written():
    rows = [row for line in PAGE.splitlines() if (row := re.findall(r"`([\w.]+=\S+)`", line))]
    assert len(rows) > 25
    for row in rows:
        values = to_values(load_architecture(None, row, platform="cpu"))
        for key, text in (setting.split("=") for setting in row):
            value = reduce(dict.get, key.split("."), values)
            assert (list(value) if isinstance(value, tuple) else value) == yaml.safe_load(text)
