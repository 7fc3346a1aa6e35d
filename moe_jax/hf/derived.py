"""Arrays that a checkpoint leaves out, because they follow from its tokenizer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from moe_jax.errors import InputError
from moe_jax.hf.origin import Files
from moe_jax.hf.sources import Source
from moe_jax.models.config import ModelConfig


class DerivedTensor(NamedTuple):
    values: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self) -> np.ndarray:
        return self.values


def derive_absent(
    sources: Iterable[Source], stored: dict[str, Any], config: ModelConfig, files: Files
) -> dict[str, Any]:
    absent = ((x.name, x.derive) for x in sources if x.derive and x.name not in stored)
    return {name: DerivedTensor(derive(config, files)) for name, derive in absent}


def is_implied(source: Source, values: Any, config: ModelConfig, files: Files) -> bool:
    """Whether an export with these tokenizer files may leave the array out."""
    try:
        return source.derive is not None and np.array_equal(source.derive(config, files), values)
    except InputError:
        return False
