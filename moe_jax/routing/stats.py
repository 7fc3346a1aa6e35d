"""What a router reports: sums and counts, from which losses and health figures follow."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.errors import InputError
from moe_jax.routing.config import RouterConfig
from moe_jax.routing.losses import Pool, RouterTotals, balance_losses


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RouterStats:
    """Stack these over layers and add them (`+`) over micro-batches."""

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
        return RouterTotals(self.pool.tokens, self.documents, self.pool)

    @property
    def aux_loss(self) -> Float[Array, ""]:
        """The sum over losses and layers, each times its coefficient."""
        return self.loss()

    def loss(self, totals: RouterTotals | None = None) -> Float[Array, ""]:
        """`aux_loss`; or, with a whole step's `totals`, this micro-batch's share of it."""
        weighted = (
            coefficient * term.sum()
            for name, term in self.losses(totals).items()
            if (coefficient := getattr(self.config, f"{name}_loss"))
        )
        return sum(weighted, jnp.zeros((), jnp.float32))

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
    def load(self) -> Float[Array, "*layers experts"]:
        """Each expert's assignments over the mean."""
        return self.counts / self._assignments[..., None] * self.counts.shape[-1]

    @property
    def overload(self) -> Float[Array, "*layers"]:
        """The busiest expert's load: 1 is perfect balance."""
        return self.load.max(-1)

    @property
    def idle_experts(self) -> Int[Array, "*layers"]:
        return (self.counts == 0).sum(-1)

    @property
    def entropy(self) -> Float[Array, "*layers"]:
        """The mean entropy of a token's expert probabilities, in nats."""
        return self.entropy_sum / jnp.maximum(self.pool.tokens, 1)

    @property
    def dropped_share(self) -> Float[Array, "*layers"]:
        return self.dropped / self._assignments

    @property
    def _assignments(self) -> Array:
        return jnp.maximum(self.counts.sum(-1), 1)
