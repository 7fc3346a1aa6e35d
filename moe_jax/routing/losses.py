"""What a router reports: sums and counts, and the losses and health figures that follow."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.documents import Documents
from moe_jax.errors import InputError
from moe_jax.routing.candidates import Candidates
from moe_jax.routing.config import RouterConfig
from moe_jax.routing.scores import normalize, reciprocal


class Pool(NamedTuple):
    """Sums over a set of real tokens, before any drop."""

    tokens: Int[Array, "*pools"]
    counts: Int[Array, "*pools experts"]
    group_hits: Int[Array, "*pools groups"]
    """Tokens with at least one expert in the group."""
    probabilities: Float[Array, "*pools experts"]


class RouterTotals(NamedTuple):
    """An optimizer step's counts, which make its losses add up under gradient accumulation."""

    tokens: Int[Array, "*layers"]
    documents: Int[Array, "*layers"]
    pool: Pool | None = None
    """Needed only by a balance loss of scope "batch" or "all_layers"."""

    def __add__(self, other: "RouterTotals") -> "RouterTotals":  # type: ignore[override]
        return jax.tree.map(jnp.add, self, other)

    def __radd__(self, start: int) -> "RouterTotals":
        return self if start == 0 else NotImplemented


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RouterStats:
    """A router's counts and losses. They stack over layers, and add (`+`) over micro-batches."""

    counts: Int[Array, "*layers experts"]
    """Assignments before any drop."""
    dropped: Int[Array, "*layers"]
    documents: Int[Array, "*layers"]
    pool: Pool
    balance_sums: Float[Array, "*layers 3"]
    """Balance losses whose pools end within a call, summed over documents or tokens."""
    z_sum: Float[Array, "*layers"]
    orthogonal_sum: Float[Array, "*layers"]
    entropy_sum: Float[Array, "*layers"]
    quantiles: Array | None
    """What quantile balancing observed."""
    config: RouterConfig = dataclasses.field(metadata={"static": True})
    choices: Int[Array, "*layers batch seq width"] | None = None
    """The experts before any drop, as `replay` takes them. A layer fills it; a sum has none."""

    def __add__(self, other: "RouterStats") -> "RouterStats":
        terms = (dataclasses.replace(stats, choices=None) for stats in (self, other))
        return jax.tree.map(jnp.add, *terms)

    def __radd__(self, start: int) -> "RouterStats":
        return dataclasses.replace(self, choices=None) if start == 0 else NotImplemented

    @property
    def totals(self) -> RouterTotals:
        """What `loss` needs of a whole step, once these are the sum of its micro-batches."""
        return RouterTotals(self.pool.tokens, self.documents, self.pool)

    @property
    def aux_loss(self) -> Float[Array, ""]:
        """The sum over losses and layers, each times its coefficient."""
        return self.loss()

    @standard_promotion()
    def loss(self, totals: RouterTotals | None = None) -> Float[Array, ""]:
        """`aux_loss`; or, with a whole step's `totals`, this micro-batch's share of it."""
        weighted = (
            coefficient * term.sum()
            for name, term in self.losses(totals).items()
            if (coefficient := getattr(self.config, f"{name}_loss"))
        )
        return sum(weighted, jnp.zeros((), jnp.float32))

    @standard_promotion()
    def losses(self, totals: RouterTotals | None = None) -> dict[str, Float[Array, "*layers"]]:
        """Unweighted, per layer. A balance loss over all layers is one number."""
        totals = self.totals if totals is None else totals
        tokens = jnp.maximum(totals.tokens, 1)
        balance = self._balance(totals)
        return {
            "expert": balance[..., 0],
            "device": balance[..., 1],
            "comm": balance[..., 2],
            "z": self.z_sum / tokens,
            "orthogonal": self.orthogonal_sum / tokens,
        }

    def _balance(self, totals: RouterTotals) -> Array:
        scope = self.config.loss_scope
        if scope in ("sequence", "micro_batch"):
            pools = totals.documents if scope == "sequence" else totals.tokens
            return self.balance_sums / jnp.maximum(pools, 1)[..., None]
        if totals.pool is None and self.config.has_balance_loss:
            raise InputError(f"loss_scope={scope!r} needs the step's expert counts in totals.pool")
        # Given the step's counts, the loss is linear in each micro-batch's probabilities.
        pool = (totals.pool or self.pool)._replace(probabilities=self.pool.probabilities)
        if scope == "all_layers":
            pool = jax.tree.map(lambda sums: sums.sum(range(self.documents.ndim)), pool)
        return balance_losses(self.config, pool)

    @property
    @standard_promotion()
    def load(self) -> Float[Array, "*layers experts"]:
        """Each expert's assignments over the mean."""
        return self.counts / self._assignments[..., None] * self.counts.shape[-1]

    @property
    def overload(self) -> Float[Array, "*layers"]:
        """The busiest expert's load: 1 is perfect balance."""
        return self.load.max(-1)

    @property
    def idle_experts(self) -> Int[Array, "*layers"]:
        """How many experts got no token."""
        return jnp.count_nonzero(self.counts == 0, axis=-1)

    @property
    @standard_promotion()
    def entropy(self) -> Float[Array, "*layers"]:
        """The mean entropy of a token's expert probabilities, in nats."""
        return self.entropy_sum / jnp.maximum(self.pool.tokens, 1)

    @property
    def dropped_share(self) -> Float[Array, "*layers"]:
        """The share of assignments that a capacity dropped."""
        return self.dropped / self._assignments

    @property
    def _assignments(self) -> Array:
        return jnp.maximum(self.counts.sum(-1), 1)


def measure(
    candidates: Candidates, selected: Array, kept: Array, kernel: Array | None
) -> RouterStats:
    """The stats of the global batch, but for the quantiles."""
    config, logits, documents = candidates.config, candidates.logits, candidates.documents
    # Signed scores are no distribution. They take no balance loss, but have an entropy.
    scores = jax.nn.softmax(logits) if config.has_signed_scores else candidates.scores
    pools = sum_pools(config, selected, scores, documents)
    pool = jax.tree.map(lambda sums: sums.sum(0, dtype=sums.dtype), pools)

    balance_sums = jnp.zeros_like(pool.probabilities, shape=(3,))
    if config.loss_scope == "sequence":
        balance_sums = balance_losses(config, pools).sum(0)
    entropy = jax.scipy.special.entr(lax.stop_gradient(normalize(scores))).sum(-1)
    orthogonal = orthogonal_loss(kernel) if config.orthogonal_loss and kernel is not None else 0.0
    counts = pool.counts
    if config.count_first_choice_only:
        counts = count_experts(selected, config.total_experts)[0]
    own = RouterStats(
        counts=counts,
        dropped=jnp.sum(selected >= 0) - jnp.sum(kept >= 0),
        documents=documents.is_first.sum(),
        pool=pool,
        balance_sums=balance_sums,
        z_sum=jnp.sum(jax.nn.logsumexp(logits, axis=-1) ** 2, where=documents.real),
        orthogonal_sum=pool.tokens.astype(jnp.float32) * orthogonal,
        entropy_sum=jnp.sum(entropy, where=documents.real),
        quantiles=None,
        config=config,
    )
    stats = lax.psum(own, documents.extent.axes)
    if config.loss_scope == "micro_batch":
        balance_sums = balance_losses(config, stats.pool) * stats.pool.tokens
        stats = dataclasses.replace(stats, balance_sums=balance_sums)
    return stats


def count_experts(
    experts: Int[Array, "batch seq k"], num_experts: int, pool: Array | int = 0, pools: int = 1
) -> Int[Array, "pools experts"]:
    cells = jnp.where(experts >= 0, jnp.asarray(pool)[..., None] * num_experts + experts, -1)
    counts = jnp.zeros(pools * num_experts, jnp.int32)
    counts = counts.at[cells.ravel()].add(1, mode="drop", wrap_negative_indices=False)
    return counts.reshape(pools, num_experts)


@partial(jax.jit, static_argnums=0)  # Traced once, for all layers.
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

    experts = experts[..., :1] if config.count_first_choice_only else experts
    groups = config.groups.count if config.groups else 1
    hits = ((experts // (config.total_experts // groups))[..., None] == jnp.arange(groups)).any(2)
    normalizer = jnp.where(real, reciprocal(scores.sum(-1)), 0)
    total, marks = config.total_experts, jnp.concatenate([real[..., None], hits], axis=-1)
    if is_scattered:  # Counted as further experts, tokens and hits need no scatters of their own.
        further = jnp.where(marks, total + jnp.arange(1 + groups), -1)
        counted = jnp.concatenate([experts, further], axis=-1)
        counts = count_experts(counted, total + 1 + groups, pool, pools)
        shares = lax.collapse(normalizer[..., None] * scores, 0, 2)
        probabilities = jax.ops.segment_sum(shares, pool.ravel(), pools)
    else:
        counts = count_experts(experts, total, pool, pools)
        counts = jnp.concatenate([counts, marks.sum(1, dtype=jnp.int32)], axis=1)
        # As a matmul, no token's probabilities are ever stored.
        probabilities = jnp.einsum(
            "bs,bse->be", normalizer, scores, precision=lax.Precision.HIGHEST
        )

    def join_on_first_device(x: Array) -> Array:
        is_first = lax.axis_index(extent.row_axes) == 0
        return x.at[:shared].set(jnp.where(is_first, lax.psum(x[:shared], extent.row_axes), 0))

    if by_document and extent.row_axes:
        counts, probabilities = map(join_on_first_device, (counts, probabilities))
    return Pool(counts[:, total], counts[:, :total], counts[:, total + 1 :], probabilities)


def _document_pools(documents: Documents) -> tuple[Int[Array, "batch seq"], int, int]:
    """Each token's pool, the number of leading pools that devices share, and that of all.

    Of the documents that start in a piece of a sequence, only the last can reach another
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


@partial(jax.jit, static_argnums=0)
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


@standard_promotion()
def orthogonal_loss(kernel: Float[Array, "d_model experts"]) -> Float[Array, ""]:
    """How far the columns of a router's [d_model, experts] matrix are from orthogonal."""
    kernel = jnp.asarray(kernel, jnp.float32)
    unit = kernel * lax.rsqrt(jnp.maximum(jnp.sum(kernel**2, axis=0), 1e-24))
    gram = jnp.matmul(unit.T, unit, precision=lax.Precision.HIGHEST)
    return jnp.mean((gram - jnp.eye(len(gram), dtype=gram.dtype)) ** 2)
