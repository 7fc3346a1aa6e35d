"""Top-k, and its limit to a token's best groups of experts."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

if TYPE_CHECKING:
    from moe_jax.routing.config import Groups


def largest(keys: Array, k: int) -> Array:
    """Indices of the k largest keys, best first. Ties go to the lower index."""
    keys = lax.stop_gradient(keys)
    return lax.top_k(jnp.where(keys == 0, 0, keys), k)[1]  # top_k ranks -0.0 below 0.0.


def limit_to_groups(
    keys: Float[Array, "*tokens experts"], groups: "Groups", top_k: int | None = None
) -> Float[Array, "*tokens experts"]:
    """Minus infinity outside the kept groups.

    With `top_k`, also on keys known to miss the top k, which makes ranking the rest faster.
    """
    grouped = keys.reshape(*keys.shape[:-1], groups.count, -1)
    leaders = _leaders(grouped, groups.rated_by)
    best_groups = largest(sum(leaders[1:], leaders[0]), groups.keep)
    kept = (best_groups[..., None] == jnp.arange(groups.count)).any(-2)
    floor = jnp.full_like(keys[..., :1], -jnp.inf)
    if top_k is not None and top_k <= groups.keep * groups.rated_by:
        floor = jnp.where(kept, leaders[-1], jnp.inf).min(-1, keepdims=True)
    floor = jnp.where(kept, floor, jnp.inf)
    return jnp.where(grouped < floor[..., None], -jnp.inf, grouped).reshape(keys.shape)


def _leaders(keys: Array, count: int) -> tuple[Array, ...]:
    """The largest keys, best first. One reduction is much faster than a top-k of short rows."""
    if count == 1:
        return (keys.max(-1),)
    if count > 2:
        return jnp.unstack(lax.top_k(keys, count)[0], axis=-1)

    def best_two(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.max(a[0], b[0]), lax.max(lax.min(a[0], b[0]), lax.max(a[1], b[1]))

    none = jnp.array(-jnp.inf, keys.dtype)
    return lax.reduce((keys, jnp.full_like(keys, none)), (none, none), best_two, (keys.ndim - 1,))
