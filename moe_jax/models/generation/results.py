"""What generation returns, and how the pieces that devices make are put together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.errors import InputError
from moe_jax.models.decoder import Decoder
from moe_jax.models.names import require_finite_weights
from moe_jax.models.replay import Selections, selection_shapes


class Generation(NamedTuple):
    """`generate`'s new [batch, new] tokens. Past a length, tokens and log-probabilities are 0."""

    tokens: Int[Array, "batch new"]
    logprobs: Float[Array, "batch new"]
    """Under the model at temperature 1, whatever the sampler was."""
    lengths: Int[Array, " batch"]
    """With the stop token, if one came."""
    selections: Selections | None = None
    """With `record=True`: for each prompt and its new tokens, end to end from column 0."""


def empty_generation(model: Decoder, shape: tuple[int, int], recorded: int, xp: Any = jnp) -> Any:
    """With room for the choices of so many tokens in each row, if any. `xp` is NumPy or JAX's."""
    return Generation(
        xp.zeros(shape, np.int32),
        xp.zeros(shape, np.float32),
        xp.zeros(shape[0], np.int32),
        no_selections(model, shape[0], recorded, xp) if recorded else None,
    )


def no_selections(model: Decoder, rows: int, length: int, xp: Any = jnp) -> Selections:
    shapes = selection_shapes(model.config, rows, length)
    return Selections(*(xp.full(shape, -1, np.int32) if shape else None for shape in shapes))


class Answers:
    """A `Generation` on the host, which grows as rows are read and decoded."""

    def __init__(self, model: Decoder, prompts: Sequence[Any], new: int, record: bool) -> None:
        self.model, self.starts = model, np.array([len(prompt) for prompt in prompts])
        recorded = (self.starts.max() + new) * record
        self.so_far = empty_generation(model, (len(prompts), new), recorded, np)

    def add_prompt(self, request: int, chosen: Selections | None, row: int) -> None:
        self._note(request, 0, self.starts[request], chosen, row)

    def add_tokens(self, request: int, new: Any, row: int) -> None:
        """From that row of a `Generation`."""
        done, count = self.so_far.lengths[request], new.lengths[row]
        self._require_finite(new.logprobs[row])
        self.so_far.tokens[request, done : done + count] = new.tokens[row, :count]
        self.so_far.logprobs[request, done : done + count] = new.logprobs[row, :count]
        self.so_far.lengths[request] += count
        self._note(request, self.starts[request] + done, count, new.selections, row)

    def result(self) -> Generation:
        # On a CPU, a device's array might otherwise share memory with the one that still grows.
        return jax.device_put(jax.tree.map(np.copy, self.so_far))

    def _note(self, request: int, start: int, count: int, chosen: Any, row: int) -> None:
        for table, new in zip(*map(jax.tree.leaves, (self.so_far.selections, chosen)), strict=True):
            table[request, start : start + count] = new[row, :count]

    def _require_finite(self, logprobs: np.ndarray) -> None:
        """A draw from NaN is a token like any other. Under `jit` only `logprobs` tell."""
        if np.isfinite(logprobs).all():
            return
        require_finite_weights(self.model, self.model.config, "the logits are not finite")
        raise InputError(
            "the logits are not finite, though the weights are: "
            f"the model overflows in {self.model.dtype}"
        )
