"""Sparse attention on TPU.

The entries stay in VMEM as float32, where a row can be read, and its gradient added, by index.
More of them than fit there are taken in segments, which merge through their log-sum-exp.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from moe_jax.kernels.chunks import MASKED, Span
from moe_jax.kernels.common import TPU_DTYPES, ceil_div, pad_axis, pad_to_multiples, round_up
from moe_jax.kernels.sparse_attention import tpu_kernels
from moe_jax.kernels.sparse_attention.operands import Attended, Operands
from moe_jax.kernels.sparse_attention.padded import PaddedPasses
from moe_jax.kernels.sparse_attention.tpu_kernels import Keys
from moe_jax.kernels.support import Selected
from moe_jax.kernels.tpu import LANES, compiler_params

GROUP = 8
"""Queries in one step of the grid."""


@dataclasses.dataclass(frozen=True)
class Kernels(PaddedPasses):
    block: int = 256
    """Entries in one matmul."""
    segment_bytes: int = 2**24

    name, dtypes, head_multiple = "tpu", TPU_DTYPES, 16

    def tiled_forward(self, operands: Operands, *, scale: float) -> Attended:
        queries = _in_groups(operands.queries)
        per_head = jax.ShapeDtypeStruct((*queries.shape[:2], 1, queries.shape[2]), jnp.float32)
        parts = []
        for sink, keys in self._segments(operands):
            (output, *masses), _ = self._call(
                partial(tpu_kernels.forward, scale),
                keys,
                [queries],
                [queries, per_head, per_head],
                sink,
            )
            parts.append(Attended(output, *(x[:, :, 0] for x in masses)))
        if len(parts) == 1:
            return parts[0]
        log_mass = jax.nn.logsumexp(jnp.stack([part.log_mass for part in parts]), axis=0)
        output = sum(jnp.exp(part.log_mass - log_mass)[..., None] * part.output for part in parts)
        return Attended(jnp.asarray(output, queries.dtype), log_mass, parts[0].local_log_mass)

    def tiled_backward(
        self, operands: Operands, log_mass: Array, baseline: Array, doutput: Array, *, scale: float
    ) -> tuple[Array, Array, Array | None]:
        per_query = operands.queries, doutput, log_mass[:, :, None], baseline[:, :, None]
        inputs, kernel = [_in_groups(x) for x in per_query], partial(tpu_kernels.backward, scale)
        results = [
            self._call(kernel, keys, inputs, inputs[:1]) for _, keys in self._segments(operands)
        ]
        dqueries = sum(dq.astype(jnp.float32) for (dq,), _ in results)
        dbands, *_ = results[0][1]
        unfold = jax.linear_transpose(
            partial(_bands, operands), operands.window_kv.astype(jnp.float32)
        )
        dentries = None
        if operands.entries is not None:
            dentries = jnp.concatenate([dtables[1] for _, dtables in results], axis=1)
        return jnp.asarray(dqueries, doutput.dtype), unfold(dbands)[0], dentries

    def _segments(self, operands: Operands) -> Iterator[tuple[Array, Keys]]:
        """The sink and the keys of each call. Only the first has the real sink and the window."""
        reach, sink = round_up(operands.window, LANES), operands.sink[:, None]
        position = jnp.arange(operands.queries.shape[1], dtype=jnp.int32)
        shift = position // reach * reach - (reach - operands.window + 1)
        window = [x - shift for x in operands.window_span]
        bands = _bands(operands, operands.window_kv)
        if operands.entries is None:
            yield sink, Keys(_in_groups(jnp.stack(window, axis=2)), bands)
            return

        support, (_, count, width) = operands.support, operands.entries.shape
        most = max(self.segment_bytes // (4 * width), 1)
        size = round_up(ceil_div(count, ceil_div(count, most)), self.block)
        indices = None
        if isinstance(support, Selected):  # Sorted, so that each segment's are a span of them.
            indices = jnp.sort(jnp.where(support.valid, support.indices, jnp.iinfo(jnp.int32).max))
        for start in range(0, count, size):
            table = pad_axis(operands.entries[:, start : start + size], 1, size).astype(jnp.float32)
            rows = None
            if indices is None:
                assert isinstance(support, Span)
                span = [jnp.clip(x - start, 0, size) for x in support]
            else:
                span = [jnp.sum(indices < x, axis=2) for x in (start, start + size)]
                rows = _in_groups(
                    pad_to_multiples(jnp.clip(indices - start, 0, size - 1), self.block)
                )
            spans = _in_groups(jnp.stack([*window, *span], axis=2).astype(jnp.int32))
            yield sink, Keys(spans, bands, table, rows)
            sink, window = jnp.full_like(sink, MASKED / 2), [jnp.zeros_like(x) for x in window]

    def _call(
        self, kernel: Callable[..., None], keys: Keys, inputs: Any, outputs: Any, sink: Any = None
    ) -> Any:
        """Without a `sink` this is the backward pass, which also returns the keys' gradients."""
        batch, length, _, width = inputs[0].shape
        specs = _Specs(keys)
        tables = [] if sink is not None else [x for x in (keys.bands, keys.table) if x is not None]
        whole = pl.BlockSpec(sink.shape, lambda b, i: (0, 0)) if sink is not None else None
        return pl.pallas_call(
            partial(kernel, keys.bands.shape[2] // (2 * GROUP)),
            (
                [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
                [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in tables],
            ),
            grid=(batch, length // GROUP),
            in_specs=[specs.keys, [_per_query(x) for x in inputs], whole],
            out_specs=([_per_query(x) for x in outputs], [specs.bands, specs.table][: len(tables)]),
            scratch_shapes=[pltpu.VMEM((self.block, width), jnp.float32)],
            compiler_params=compiler_params("parallel", "arbitrary" if tables else "parallel"),
            name="sparse_attention_" + ("backward" if tables else "forward"),
        )(keys, inputs, sink)


class _Specs(NamedTuple):
    of: Keys

    @property
    def bands(self) -> Any:
        _, _, rows, width = self.of.bands.shape
        return pl.BlockSpec(
            (None, None, rows, width), lambda b, i: (b, i // (rows // (2 * GROUP)), 0, 0)
        )

    @property
    def table(self) -> Any:
        if self.of.table is None:
            return None
        shape = None, *self.of.table.shape[1:]
        return pl.BlockSpec(shape, lambda b, i: (b, 0, 0), pipeline_mode=pl.Buffered(1))

    @property
    def keys(self) -> Keys:
        scalars = partial(_per_query, memory_space=pltpu.SMEM)
        rows = None if self.of.rows is None else scalars(self.of.rows)
        return Keys(scalars(self.of.spans), self.bands, self.table, rows)


def _per_query(x: Any, **options: Any) -> Any:
    rest = (0,) * (len(x.shape) - 2)
    return pl.BlockSpec((None, GROUP, *x.shape[2:]), lambda b, i: (b, i, *rest), **options)


def _in_groups(x: Array) -> Array:
    return pad_axis(x, 1, round_up(x.shape[1], GROUP))


def _bands(operands: Operands, window_kv: Array) -> Array:
    """For each run of `reach` queries, their own rows and as many before them."""
    reach, length = round_up(operands.window, LANES), operands.queries.shape[1]
    before, after = reach - operands.window + 1, -length % reach
    runs = jnp.pad(window_kv, ((0, 0), (before, after), (0, 0)))
    runs = runs.reshape(len(runs), -1, reach, runs.shape[2])
    return jnp.concatenate([runs[:, :-1], runs[:, 1:]], axis=2)
