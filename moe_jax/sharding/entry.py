"""From a caller's global arrays into `shard_map`, and back."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from moe_jax.documents import Documents, Extent, checked_segment_ids, find_documents
from moe_jax.errors import require
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.manual_axes import vary
from moe_jax.sharding.layout import Layout
from moe_jax.sharding.mesh import place
from moe_jax.sharding.weights import weight_specs, with_cuts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """Which part of the batch a device has. Every layer's `on_shard` takes one."""

    rows: Documents
    """Of its rows, whole. That is a few integers per token, and saves exchanging them."""
    layout: Layout = dataclasses.field(metadata={"static": True})

    @property
    def documents(self) -> Documents:
        """Of its own tokens."""
        return jax.tree.map(self.layout.pieces.take, self.rows)

    @property
    def gathered_documents(self) -> Documents:
        """Of the tokens that it has after `layout.gather_tokens`."""
        return jax.tree.map(self.layout.context_pieces.take, self.rows)

    def with_segments(self, segment_ids: Int[Array, "batch seq"]) -> "Shard":
        """The same rows with other documents; or, where rows are not split, another length."""
        found, extent = find_documents(segment_ids, segment_ids.shape), self.rows.extent
        shape = extent.shape if extent.row_axes else (extent.shape[0], segment_ids.shape[1])
        row = jnp.broadcast_to(self.rows.row[:, :1], segment_ids.shape)
        found = dataclasses.replace(
            found, row=row, extent=extent._replace(shape=shape, packed=True)
        )
        return Shard(vary(found, self.layout.rows), self.layout)


class Results(NamedTuple):
    """What a function that runs on shards returns."""

    by_token: Any = None
    """[batch, seq, ...] arrays, for the device's own tokens."""
    by_row: Any = None
    """[batch, ...] arrays, equal on all devices that share the rows."""
    shared: Any = None
    """Equal on all devices."""
    by_column: Any = None
    """[batch, seq, columns] arrays for the gathered tokens, with columns split by tensor."""


def run_sharded(
    function: Callable[..., Results],
    module: Any,
    layout: Layout,
    like: Any,
    segment_ids: Any,
    *,
    by_token: Mapping[str, Any] = {},
    by_row: Mapping[str, Any] = {},
    shared: Mapping[str, Any] = {},
    static: Mapping[str, Any] = {},
) -> Results:
    """Compiles `function(module, shard, **inputs)` and runs it on each device's part.

    `like` is the caller's [batch, seq, ...] array. A batch that the mesh does not divide is
    padded, and the results come back in the shape and the sharding of `like`.
    """
    segment_ids = checked_segment_ids(segment_ids, like.shape[:2])
    require(
        layout.sizes or not jax.typeof(jax.tree.leaves(module)[0]).sharding.mesh.explicit_axes,
        "these weights lie on an Explicit mesh: call them under its jax.set_mesh",
    )
    call = _Call(function, tuple(static.items()), layout, like.shape, _spec_of(like))
    return _run(call, module, segment_ids, dict(by_token), dict(by_row), dict(shared))


class _Call(NamedTuple):
    function: Callable[..., Results]
    static: tuple[tuple[str, Any], ...]
    layout: Layout
    shape: tuple[int, ...]
    spec: PartitionSpec | None
    """The caller's sharding, where it can be known."""


def _spec_of(x: Any) -> PartitionSpec | None:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return jax.typeof(x).sharding.spec
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    on_this_mesh = isinstance(sharding, NamedSharding) and sharding.mesh.abstract_mesh == mesh
    return sharding.spec if sharding is not None and on_this_mesh else None


@partial(jax.jit, static_argnums=0)
def _run(call: _Call, module: Any, segment_ids: Any, *inputs: dict[str, Any]) -> Results:
    if not call.layout.sizes:
        return _on_shard(call, module, segment_ids, *inputs)
    run = partial(_over_mesh, call)
    if call.spec is None:
        return run(module, segment_ids, *inputs)

    spec = call.spec
    rows, tokens = call.layout.spec_of_rows(call.shape[0]), PartitionSpec(*spec[:2])
    if jax.sharding.get_abstract_mesh().explicit_axes:
        out = Results(tokens, rows, PartitionSpec(), tokens)
        results = jax.sharding.auto_axes(run, out_sharding=out)(module, segment_ids, *inputs)
    else:
        results = run(module, segment_ids, *inputs)
    by_token, by_column = jax.tree.map(
        lambda y: place(y, spec if y.shape == call.shape else tokens),
        (results.by_token, results.by_column),
    )
    return results._replace(by_token=by_token, by_column=by_column)


def _over_mesh(
    call: _Call, module: Any, segment_ids: Any, by_token: Any, by_row: Any, shared: Any
) -> Results:
    layout, (batch, length, *_), module = call.layout, call.shape, with_cuts(module)
    rows, tokens = _padded_shape(call)
    by_token = jax.tree.map(lambda x: _pad(_pad(x, 0, rows), 1, tokens), by_token)
    segment_ids, by_row = jax.tree.map(lambda x: _pad(x, 0, rows), (segment_ids, by_row))

    of_rows = PartitionSpec(layout.rows or None)
    of_tokens = PartitionSpec(layout.rows or None, layout.sequence or None)
    of_columns = PartitionSpec(layout.rows or None, layout.context or None, layout.tensor or None)
    results = jax.shard_map(
        partial(_on_shard, call),
        in_specs=(weight_specs(module, layout), of_rows, of_tokens, of_rows, PartitionSpec()),
        out_specs=Results(of_tokens, of_rows, PartitionSpec(), of_columns),
    )(module, segment_ids, by_token, by_row, shared)

    by_token, by_column = jax.tree.map(
        lambda y: y[:batch, :length], (results.by_token, results.by_column)
    )
    by_row = jax.tree.map(lambda y: y[:batch], results.by_row)
    return Results(by_token, by_row, results.shared, by_column)


def _on_shard(
    call: _Call, module: Any, segment_ids: Any, by_token: Any, by_row: Any, shared: Any
) -> Results:
    layout = call.layout
    by_token = jax.tree.map(layout.pieces.from_blocks, by_token)
    shard = Shard(vary(_own_rows(call, segment_ids), layout.rows), layout)
    results = call.function(module, shard, **by_token, **by_row, **shared, **dict(call.static))
    return results._replace(by_token=jax.tree.map(layout.pieces.to_blocks, results.by_token))


def _own_rows(call: _Call, segment_ids: Array | None) -> Documents:
    """The documents of this device's rows, in which what the mesh added is padding."""
    layout, (batch, length, *_), pieces = call.layout, call.shape, call.layout.pieces
    rows, tokens = _padded_shape(call)
    shape = rows // layout.size(layout.rows), tokens
    found = find_documents(None if segment_ids is None else pad_axis(segment_ids, 1, tokens), shape)
    row = found.row + (lax.axis_index(layout.rows) * shape[0] if layout.rows else 0)
    real = found.real
    if (rows, tokens) != (batch, length):
        real &= (row < batch) & (found.index < length)
    packed = segment_ids is not None
    extent = Extent(
        (batch, length), packed, layout.axes, pieces.axes, pieces.count, pieces.per_device
    )
    return dataclasses.replace(found, real=real, row=row, extent=extent)


def _padded_shape(call: _Call) -> tuple[int, int]:
    layout, (batch, length, *_) = call.layout, call.shape
    return round_up(batch, layout.size(layout.rows)), round_up(length, layout.pieces.count)


def _pad(x: Array, axis: int, size: int) -> Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = pad_axis(jax.random.key_data(x), axis, size)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return pad_axis(x, axis, size)
