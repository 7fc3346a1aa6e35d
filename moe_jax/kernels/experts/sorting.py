"""Orders assignments by expert. Assignment `t * k + j` is choice j of token t."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int


def flat_experts(experts: Int[Array, "tokens k"], num_experts: int) -> Int[Array, " assignments"]:
    """Renames "none" to `num_experts`, which sorts last; as an index, -1 would wrap."""
    flat = experts.reshape(-1)
    return jnp.where((flat >= 0) & (flat < num_experts), flat, num_experts)


def group_sizes(groups: Int[Array, " items"], num_groups: int) -> Int[Array, " groups"]:
    return jnp.zeros(num_groups, jnp.int32).at[groups].add(1, mode="drop")


def stable_order(groups: Int[Array, " items"], num_groups: int) -> Int[Array, " items"]:
    """A stable argsort of values in [0, num_groups]."""
    if (num_groups + 1) * len(groups) >= 2**31:
        return jnp.argsort(groups).astype(jnp.int32)
    # One packed key sorts several times faster than a pair of arrays.
    packed = groups * len(groups) + jnp.arange(len(groups), dtype=jnp.int32)
    return lax.sort(packed, is_stable=False) % len(groups)
