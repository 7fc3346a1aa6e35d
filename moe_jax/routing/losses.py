"""The balance losses over a pool of tokens, and the orthogonal loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.documents import Documents
from moe_jax.routing.config import RouterConfig
from moe_jax.routing.scores import reciprocal


class Pool(NamedTuple):
    """Sums over a set of real tokens, before any drop."""

    tokens: Int[Array, "*pools"]
    counts: Int[Array, "*pools experts"]
    group_hits: Int[Array, "*pools groups"]
    """Tokens with at least one expert in the group."""
    probabilities: Float[Array, "*pools experts"]


class RouterTotals(NamedTuple):
    """A whole optimizer step's counts, which make micro-batch losses add up to the step's."""

    tokens: Int[Array, "*layers"]
    documents: Int[Array, "*layers"]
    pool: Pool | None = None
    """Needed only by a balance loss of scope "batch" or "all_layers"."""

    def __add__(self, other: "RouterTotals") -> "RouterTotals":  # type: ignore[override]
        return jax.tree.map(jnp.add, self, other)

    def __radd__(self, start: int) -> "RouterTotals":
        return self if start == 0 else NotImplemented


def count_experts(
    experts: Int[Array, "batch seq k"], num_experts: int, pool: Array | int = 0, pools: int = 1
) -> Int[Array, "pools experts"]:
    cells = jnp.where(experts >= 0, jnp.asarray(pool)[..., None] * num_experts + experts, -1)
    counts = jnp.zeros(pools * num_experts, jnp.int32)
    counts = counts.at[cells.ravel()].add(1, mode="drop", wrap_negative_indices=False)
    return counts.reshape(pools, num_experts)


def sum_pools(
    config: RouterConfig,
    experts: Int[Array, "batch seq k"],
    scores: Float[Array, "batch seq experts"],
    documents: Documents,
) -> Pool:
    """Pools that hold each of the batch's tokens once, on one of the devices.

    With `loss_scope="sequence"` each is a whole document, or empty.
    """
    real, extent = documents.real, documents.extent
    by_document = config.loss_scope == "sequence"
    is_scattered = by_document and extent.packed
    pool, pools = jnp.arange(len(real))[:, None], len(real)
    shared = pools
    if is_scattered:
        pool, shared, pools = _document_pools(documents)

    def total(values: Array) -> Array:
        if is_scattered:
            return jax.ops.segment_sum(lax.collapse(values, 0, 2), pool.ravel(), pools)
        return values.sum(1, dtype=values.dtype)

    experts = experts[..., :1] if config.count_first_choice_only else experts
    groups = config.groups.count if config.groups else 1
    hits = ((experts // (config.total_experts // groups))[..., None] == jnp.arange(groups)).any(2)
    normalizer = jnp.where(real, reciprocal(scores.sum(-1)), 0)
    if is_scattered:
        probabilities = total(normalizer[..., None] * scores)
    else:  # As a product, no token's probabilities are ever stored.
        probabilities = jnp.einsum(
            "bs,bse->be", normalizer, scores, precision=lax.Precision.HIGHEST
        )
    sums = Pool(
        total(real.astype(jnp.int32)),
        count_experts(experts, config.total_experts, pool, pools),
        total(hits.astype(jnp.int32)),
        probabilities,
    )

    def join_on_first_device(x: Array) -> Array:
        is_first = lax.axis_index(extent.row_axes) == 0
        return x.at[:shared].set(jnp.where(is_first, lax.psum(x[:shared], extent.row_axes), 0))

    return jax.tree.map(join_on_first_device, sums) if by_document and extent.row_axes else sums


def _document_pools(documents: Documents) -> tuple[Int[Array, "batch seq"], int, int]:
    """Each token's pool, the number of leading pools that devices share, and that of all.

    Of the documents that start in a piece of a row, only the last can reach another
    device. It takes the piece's shared pool, and the others one each of their own.
    """
    extent, rows = documents.extent, len(documents.real)
    start, index = (
        x.reshape(rows, extent.own_pieces, -1) for x in (documents.start, documents.index)
    )
    may_cross = (start < index[..., :1]) | (start == start[..., -1:])
    piece = jnp.arange(rows)[:, None, None] * extent.pieces + start // start.shape[-1]
    first_token = jnp.arange(start.size).reshape(start.shape) - (index - start)
    shared = rows * extent.pieces
    pool = jnp.where(may_cross, piece, shared + first_token)
    return pool.reshape(rows, -1), shared, shared + start.size


def balance_losses(config: RouterConfig, pool: Pool) -> Float[Array, "*pools 3"]:
    """The expert, device and communication losses of DeepSeek-V2 (arXiv:2405.04434)."""
    tokens = jnp.maximum(pool.tokens, 1)[..., None]
    choices = 1 if config.count_first_choice_only else config.top_k
    load = pool.counts / tokens * (config.total_experts / choices)
    probability = pool.probabilities / tokens

    groups, kept = (config.groups.count, config.groups.keep) if config.groups else (1, 1)
    by_group = (*load.shape[:-1], groups, -1)
    group_probability = probability.reshape(by_group).sum(-1)
    return jnp.stack(
        [
            (load * probability).sum(-1),
            (load.reshape(by_group).mean(-1) * group_probability).sum(-1),
            (pool.group_hits / tokens * (groups / kept) * group_probability).sum(-1),
        ],
        axis=-1,
    )


def orthogonal_loss(kernel: Float[Array, "d_model experts"]) -> Float[Array, ""]:
    """How far the router's columns, scaled to unit length, are from orthogonal."""
    kernel = jnp.asarray(kernel, jnp.float32)
    unit = kernel * lax.rsqrt(jnp.maximum(jnp.sum(kernel**2, axis=0), 1e-24))
    gram = jnp.matmul(unit.T, unit, precision=lax.Precision.HIGHEST)
    return jnp.mean((gram - jnp.eye(len(gram), dtype=gram.dtype)) ** 2)
