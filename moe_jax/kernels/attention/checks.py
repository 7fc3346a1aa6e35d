"""The checks that dense and sparse attention share."""

from typing import Any

import jax

from moe_jax.errors import require, require_shape
from moe_jax.kernels.common import require_floats


def check_heads(queries: Any, keys: Any, values: Any, sink: Any) -> None:
    require(queries.ndim == 4, f"queries must be [batch, seq, heads, d], got {queries.shape}")
    require(keys.ndim == 4, f"keys must be [batch, keys, kv_heads, d], got {keys.shape}")
    require_floats(queries=queries, keys=keys, values=values)
    (batch, _, heads, width), (_, count, kv_heads, _) = queries.shape, keys.shape
    require_shape("keys", keys, (batch, count, kv_heads, width))
    require_shape("values", values, (batch, count, kv_heads, *values.shape[-1:]))
    require(
        kv_heads and heads % kv_heads == 0,
        f"the keys' {kv_heads} heads must divide the queries' {heads}",
    )
    if sink is not None:
        require_shape("sink", sink, (heads,))


def logit_scale(scale: float | None, queries: Any) -> float:
    require(
        not isinstance(scale, jax.core.Tracer),
        "scale must be a Python number; multiply the queries by a learned or traced one",
    )
    return max(queries.shape[-1], 1) ** -0.5 if scale is None else float(scale)
