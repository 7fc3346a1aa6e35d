"""The embedding, the head and the cross-entropy, with the vocabulary split over tensor axes."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.invariance import stage
from moe_jax.kernels.chunked_sum import sum_over_chunks
from moe_jax.kernels.chunks import MASKED, even_chunk
from moe_jax.kernels.common import ceil_div, pad_axis, pick, round_up
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.fusion import materialized
from moe_jax.kernels.in_place import unhoisted
from moe_jax.kernels.matmuls import project_transposed
from moe_jax.manual_axes import vary, vary_together
from moe_jax.sharding.layout import Layout
from moe_jax.sharding.mesh import Names

LOGIT_ROWS = 512
"""Tokens whose logits exist at one time, on a CPU."""
LOGITS = 2**29
"""At most, on an accelerator, where each chunk costs a pass over the table's gradient."""


class Vocabulary(NamedTuple):
    """One device's rows of an embedding or a head."""

    rows: Float[Array, "own d_model"]
    size: int
    layout: Layout
    logit_scale: float
    bias: Float[Array, " own"] | None = None
    softcap: float | None = None
    column_axes: Names = ()
    """Those that still split `d_model`, in a table that is only looked up."""

    @classmethod
    def of(cls, table: Array, size: int, layout: Layout, logit_scale: float = 1.0) -> "Vocabulary":
        """A table that the mesh does not divide is stored whole, and is cut here."""
        devices = layout.size(layout.tensor)
        if size % devices:
            own = ceil_div(size, devices)
            table = pad_axis(table, 0, own * devices)
            table = lax.dynamic_slice_in_dim(table, layout.tensor_index * own, own)
        return cls(table, size, layout, logit_scale)

    def with_bias(self, bias: Float[Array, " vocab"]) -> "Vocabulary":
        padded = pad_axis(bias, 0, len(self.rows) * self.layout.size(self.layout.tensor))
        own = lax.dynamic_slice_in_dim(padded, self._first, len(self.rows))
        return self._replace(bias=own.astype(jnp.float32))

    @jax.named_scope("vocabulary")
    def embed(self, ids: Int[Array, "batch seq"]) -> Float[Array, "batch own d_model"]:
        """From whole sequences of ids to the device's own tokens. Unknown ids give NaN."""
        ids = self.layout.replace(tensor=()).shards.take(ids)
        axes = self.column_axes
        asked = lax.all_gather(vary(ids, axes), axes, tiled=True) if axes else ids
        table, asked = unhoisted(self.rows, asked)
        rows = table.at[asked - self._first].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        if axes:
            rows = materialized(lax.all_to_all(materialized(rows), axes, 0, 2, tiled=True))
        is_known = (ids >= 0) & (ids < self.size)
        return self.layout.scatter_tokens(jnp.where(is_known[..., None], rows, jnp.nan))

    def logits(self, hidden: Float[Array, "*tokens d_model"]) -> Float[Array, "*tokens own"]:
        return stage(self._logits, hidden, invariant=self.layout.invariant)

    def logprobs_from(
        self, logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"]
    ) -> Float[Array, " tokens"]:
        """`logprobs`, given the logits of a vocabulary that is not split."""
        return jnp.subtract(
            *stage(self._summarize, logits, targets, invariant=self.layout.invariant).T
        )

    @jax.named_scope("vocabulary")
    def logprobs(
        self, hidden: Float[Array, "batch own d_model"], targets: Int[Array, "batch seq"]
    ) -> Float[Array, "batch own"]:
        """Of the device's own tokens, given whole sequences of targets."""
        hidden, targets = (
            self.layout.gather_tokens(hidden),
            self.layout.replace(tensor=()).shards.take(targets),
        )

        def summarize(chunk: tuple[Array, Array]) -> Array:
            own = jax.checkpoint(lambda: self._summarize(self._logits(chunk[0]), chunk[1]))
            return stage(own, invariant=self.layout.invariant)

        summaries = lax.map(summarize, self._in_chunks(hidden, targets))
        summaries = summaries.reshape(-1, 2)[: targets.size].reshape(*targets.shape, 1, 2)
        chosen, log_mass = jnp.unstack(self.layout.all_heads(summaries), axis=-1)
        return chosen.sum(-1) - jax.nn.logsumexp(log_mass, axis=-1)

    @jax.named_scope("vocabulary")
    def summed_logprobs(
        self,
        hidden: Float[Array, "batch own d_model"],
        targets: Int[Array, "batch seq"],
        scored: Bool[Array, "batch own"],
    ) -> Float[Array, ""]:
        """`logprobs(hidden, targets).sum(where=scored)`, with a matmul fewer where it can."""
        if self.layout.tensor or self.layout.invariant or self.bias is not None:
            return self.logprobs(hidden, targets).sum(where=scored)
        term = partial(_summed_logprobs, self[1:])
        chunks, *labels = self._in_chunks(hidden, self.layout.shards.take(targets), scored)
        return sum_over_chunks(term, *vary_together((self.rows, chunks, labels)))

    def _in_chunks(self, *by_token: Array) -> list[Array]:
        count, most = math.prod(by_token[0].shape[:2]), LOGIT_ROWS
        if device_class() != "cpu":
            most = 2 ** int(math.log2(LOGITS / len(self.rows)))
        rows = even_chunk(count, most)
        flat = (pad_axis(lax.collapse(x, 0, 2), 0, round_up(count, rows)) for x in by_token)
        return [x.reshape(-1, rows, *x.shape[1:]) for x in flat]

    def _logits(self, hidden: Array) -> Array:
        logits = project_transposed(hidden, self.rows) * self.logit_scale
        if self.bias is not None:
            logits += jnp.broadcast_to(self.bias, logits.shape)
        return self.softcap * jnp.tanh(logits / self.softcap) if self.softcap else logits

    def _summarize(self, logits: Array, targets: Array) -> Float[Array, "tokens 2"]:
        """The target's logit, or zero if another device has it; and the log-sum-exp."""
        chosen = pick(logits, targets[:, None] - self._first)[:, 0]
        if self.size % self.layout.size(self.layout.tensor):
            exists = self._first + jnp.arange(len(self.rows)) < self.size
            logits = jnp.where(exists, logits, MASKED)
        chosen = jnp.where((targets >= 0) & (targets < self.size), chosen, jnp.nan)
        return jnp.stack([chosen, jax.nn.logsumexp(logits, axis=-1)], axis=-1)

    @property
    def _first(self) -> Array:
        return self.layout.tensor_index * len(self.rows)


def _summed_logprobs(fields: Any, table: Array, hidden: Array, labels: list[Array]) -> Array:
    head, (targets, scored) = Vocabulary(table, *fields), labels
    return head.logprobs_from(head.logits(hidden), targets).sum(where=scored)
