"""From logits to tokens, without a sort of the vocabulary or a random number for each token."""

import dataclasses
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Key

from moe_jax.errors import require, require_integers, require_numbers
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.manual_axes import vary_like

SMALLEST, LARGEST = 1e-30, 1e30
"""Beyond these, a setting or its reciprocal leaves float32, and no draw would differ."""
BLOCK = 256
FEWEST_CANDIDATES = 64
STEP_BITS = 24
"""Of the number that is folded into a key. The others count the attempts at one step."""

Logits = Float[Array, "rows vocab"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p. The settings are arrays, so others compile nothing."""

    temperature: np.float32
    top_k: np.int32
    top_p: np.float32
    vocab_size: np.int32
    candidates: int | None = dataclasses.field(metadata={"static": True})
    """`top_k`, rounded up."""
    is_greedy: bool = dataclasses.field(metadata={"static": True})

    def __call__(
        self, logits: Logits, keys: Key[Array, " rows"], steps: Int[Array, " rows"]
    ) -> Int[Array, " rows"]:
        """A row's draw depends on its key, and on the number of tokens that it has drawn."""
        logits = jnp.where(jnp.arange(logits.shape[1])[None] < self.vocab_size, logits, -jnp.inf)
        if self.is_greedy:
            return _argmax(logits)
        if self.candidates is None:
            return self._in_nucleus(logits, keys, steps)
        best, tokens = lax.top_k(logits, min(self.candidates, logits.shape[1]))
        best = jnp.where(jnp.arange(best.shape[1])[None] < self.top_k, best, -jnp.inf)
        return _pick(tokens, self._in_nucleus(best, keys, steps))

    def _in_nucleus(self, logits: Logits, keys: Array, steps: Array) -> Array:
        """By rejection: a draw outside the nucleus is repeated among the likelier tokens."""
        mass = jnp.exp((logits - logits.max(1, keepdims=True)) / self.temperature)
        allowed = self.top_p * mass.sum(1)

        def attempt(state: Any) -> Any:
            count, tokens, floor, is_open = state
            own_keys = jax.vmap(jax.random.fold_in)(keys, steps + (count << STEP_BITS))
            drawn = _categorical(own_keys, jnp.where(logits > floor[:, None], mass, 0))
            floor = _pick(logits, drawn)
            is_outside = mass.sum(1, where=logits > floor[:, None]) >= allowed
            return count + 1, jnp.where(is_open, drawn, tokens), floor, is_open & is_outside

        start = jnp.int32(0), steps, jnp.full_like(allowed, -jnp.inf), jnp.ones(len(steps), bool)
        start = vary_like(start, (logits, keys, steps))
        return lax.while_loop(lambda state: state[3].any(), attempt, start)[1]


def make_sampler(
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    vocab_size: int | None = None,
) -> Sampler:
    """A temperature of 0 is greedy. Only ids below `vocab_size` are drawn."""
    given = SimpleNamespace(temperature=temperature, top_k=top_k, top_p=top_p)
    given.vocab_size = vocab_size
    require_numbers(given, "temperature", zero=True)
    require_numbers(given, "top_p")
    require(top_p <= 1, f"top_p must be at most 1, got {top_p}")
    require_integers(given, *(x for x in ("top_k", "vocab_size") if getattr(given, x) is not None))
    most = np.iinfo(np.int32).max
    return Sampler(
        np.float32(min(temperature, LARGEST)),
        np.int32(min(top_k or most, most)),
        np.float32(max(top_p, SMALLEST)),
        np.int32(min(vocab_size or most, most)),
        top_k and max(next_power_of_two(top_k), FEWEST_CANDIDATES),
        is_greedy=temperature < SMALLEST,
    )


def next_power_of_two(count: int) -> int:
    return 1 << (int(count) - 1).bit_length()


def _argmax(x: Logits) -> Int[Array, " rows"]:
    """Two plain reductions, which a CPU vectorises, as it does not `argmax`."""
    index = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    return jnp.where(x == x.max(1, keepdims=True), index, x.shape[1] - 1).min(1)


def _categorical(keys: Key[Array, " rows"], mass: Logits) -> Int[Array, " rows"]:
    """The Gumbel-max trick twice: for a block of tokens, and then inside it."""
    size = min(BLOCK, mass.shape[1])
    blocks = pad_axis(mass, 1, round_up(mass.shape[1], size)).reshape(len(mass), -1, size)
    shape = (size + blocks.shape[1],)
    noise = jax.vmap(partial(jax.random.gumbel, shape=shape, dtype=mass.dtype))(keys)
    block = _argmax(jnp.log(blocks.sum(2)) + noise[:, size:])
    return block * size + _argmax(jnp.log(_pick(blocks, block)) + noise[:, :size])


def _pick(table: Array, columns: Int[Array, " rows"]) -> Array:
    return table[jnp.arange(len(table)), columns]
