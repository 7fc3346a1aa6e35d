"""The one way from a caller's arrays to a device's own tokens, and back."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from moe_jax._compat import standard_promotion
from moe_jax.documents import Documents, Extent, checked_segment_ids, find_documents
from moe_jax.errors import require
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.manual_axes import vary, varying_axes
from moe_jax.routing import row_keys
from moe_jax.sharding.layout import Context, Layout
from moe_jax.sharding.mesh import Names, own_part, place, without
from moe_jax.sharding.params import weight_specs, with_metadata


class Results(NamedTuple):
    """What a function that runs on each device returns."""

    by_token: Any = None
    """[batch, seq, ...] arrays, for the device's own tokens."""
    by_sequence: Any = None
    """[batch, ...] arrays, equal on all devices that share the sequences."""
    shared: Any = None
    """Equal on all devices."""
    logits: Any = None
    """[batch, seq, vocab] for the gathered tokens, with the vocabulary split by tensor."""
    by_device: Any = None
    """Each device's own arrays, none a scalar, which only a later call's `by_device` may read."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flattened:
    """Stands for a module in many short calls, each of which would spend long on flattening it."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})


class _Call(NamedTuple):
    function: Callable[..., Results]
    static: tuple[tuple[str, Any], ...]
    layout: Layout
    shape: tuple[int, ...]
    spec: PartitionSpec | None
    """The caller's sharding, where it can be known."""


@standard_promotion()
def run_sharded(
    function: Callable[..., Results],
    module: Any,
    layout: Layout,
    like: Any,
    *,
    segment_ids: Any = None,
    key: jax.Array | None = None,
    whole: Mapping[str, Any] = {},
    by_token: Mapping[str, Any] = {},
    by_sequence: Mapping[str, Any] = {},
    shared: Mapping[str, Any] = {},
    by_device: Mapping[str, Any] = {},
    donated: Mapping[str, Any] = {},
    compiler_options: Mapping[str, Any] = {},
    **static: Any,
) -> Results:
    """Compiles `function(module, ctx, **inputs)` and runs it on each device's part.

    An input named like a field of `Context` goes there. Those in `whole` are [batch, seq]
    integers of which a device gets whole sequences. `like` is the caller's [batch, seq, ...]
    array: a batch that the mesh does not divide is padded, and results come back as `like` is.
    `donated` is like `by_device`, but the results may take its memory.
    """
    # Axes that the caller's shard_map has taken come first in any split.
    layout = layout.replace(batch=tuple(sorted(layout.batch, key=partial(_depth, layout))))
    depths = [_depth(layout, name) for name in layout.context + layout.tensor]
    require(depths == sorted(depths), "your shard_map must split over context before tensor")
    if key is not None:
        outer = _outer(layout, layout.batch) * (key.ndim == (key.dtype == jnp.uint32))
        keys = own_part(row_keys(key, len(like) * layout.size(outer)), 0, outer)
        by_sequence = {**by_sequence, "keys": keys}
    whole = {**whole, "segment_ids": checked_segment_ids(segment_ids, like.shape[:2])}
    call = _Call(function, tuple(static.items()), layout, like.shape, _spec_of(like, layout.mesh))
    return _compiled(**compiler_options)(
        call, module, *map(dict, (whole, by_token, by_sequence, shared, by_device, donated))
    )


@functools.cache
def _compiled(**options: Any) -> Callable[..., Results]:
    return jax.jit(_run, static_argnums=0, donate_argnums=7, compiler_options=options)


def _run(call: _Call, module: Any, *arrays: Any) -> Results:
    if isinstance(module, Flattened):
        module = jax.tree.unflatten(module.structure, module.leaves)
    arrays = module, *arrays
    layout, spec, run = call.layout, call.spec, partial(_over_mesh, call)
    if layout.mesh.empty:
        return _on_device(call, *arrays)
    if spec is None:
        return run(*arrays)
    tokens = PartitionSpec(*spec[:2])
    if layout.mesh.explicit_axes:
        rows, own = layout.batch_spec(call.shape[0]), _each_own(layout)
        out = Results(tokens, rows, PartitionSpec(), tokens, own)
        run = jax.sharding.auto_axes(run, axes=layout.mesh.explicit_axes, out_sharding=out)
    results = run(*arrays)
    by_token, logits = jax.tree.map(
        lambda y: place(y, spec if y.shape == call.shape else tokens, layout.mesh),
        (results.by_token, results.logits),
    )
    return results._replace(by_token=by_token, logits=logits)


def _over_mesh(call: _Call, module: Any, *inputs: Any) -> Results:
    layout, (batch, length, *_), manual = call.layout, call.shape, call.layout.mesh.manual_axes
    if manual:  # Loops need their carries to vary as the weights do, from the start.
        module, inputs = vary((module, inputs), varying_axes((module, inputs)) - set(layout.axes))
    whole, by_token, by_sequence, *others = inputs
    if outer := _outer(layout, layout.context + layout.tensor):
        whole = _join(vary(whole, outer), 1, outer)
    rows, tokens = _padded_shape(call)
    by_token = jax.tree.map(lambda x: _pad(_pad(x, 0, rows), 1, tokens), by_token)
    whole, by_sequence = jax.tree.map(lambda x: _pad(x, 0, rows), (whole, by_sequence))

    def specs(depth: int) -> tuple[tuple[PartitionSpec, ...], Results]:
        batch, context, tensor = (
            tuple(name for name in names if _depth(layout, name) == depth)
            for names in (layout.batch, layout.context, layout.shards.tensor)
        )
        rows, tokens = jax.P(batch or None), jax.P(batch or None, context + tensor or None)
        logits = jax.P(batch or None, context or None, tensor or None)
        own = _each_own(layout) if depth == 2 else jax.P()
        return (rows, tokens, rows, jax.P(), own, own), Results(tokens, rows, jax.P(), logits, own)

    run: Any = partial(_on_device, call)
    module, inputs = with_metadata(module), (whole, by_token, by_sequence, *others)
    if free := without(layout.mesh.axis_names, manual):
        run = jax.shard_map(
            # JAX misplaces what a nested shard_map keeps for its backward pass, but for its inputs.
            jax.checkpoint(run) if manual and layout.check_vma else run,
            mesh=None if jax.sharding.get_abstract_mesh().axis_names else layout.mesh,
            in_specs=(weight_specs(module, layout), *specs(2)[0]),
            out_specs=specs(2)[1],
            axis_names=set(free) if manual else set(),
            check_vma=layout.check_vma,
        )
    # Over a manual axis on which the caller's tokens are whole, this does shard_map's work.
    results = run(module, *_by_spec(own_part, specs(1)[0], inputs))
    results = _by_spec(_join, specs(1)[1], results)

    by_token, logits = jax.tree.map(lambda y: y[:batch, :length], results[::3])
    by_sequence = jax.tree.map(lambda y: y[:batch], results.by_sequence)
    return results._replace(by_token=by_token, by_sequence=by_sequence, logits=logits)


def _each_own(layout: Layout) -> PartitionSpec:
    return jax.P(without(layout.axes, layout.mesh.manual_axes) or None)


def _on_device(call: _Call, module: Any, whole: Any, by_token: Any, *others: Any) -> Results:
    layout, shards = call.layout, call.layout.shards
    tokens = _padded_shape(call)[1] * layout.size(_outer(layout, shards.axes))
    inputs = jax.tree.map(lambda x: pad_axis(x, 1, tokens), whole)
    sequences = vary(_own_sequences(call, inputs.pop("segment_ids"), tokens), layout.batch)
    inputs |= jax.tree.map(shards.from_blocks, by_token) | dict(
        ChainMap(*others), **dict(call.static)
    )
    fields = {name: inputs.pop(name) for name in Context.__annotations__ if name in inputs}
    results = call.function(module, Context(sequences, layout, **fields), **inputs)
    return results._replace(by_token=jax.tree.map(shards.to_blocks, results.by_token))


def _own_sequences(call: _Call, segment_ids: jax.Array | None, tokens: int) -> Documents:
    """The documents of this device's sequences, in which what the mesh added is padding."""
    layout, (batch, length, *_), shards = call.layout, call.shape, call.layout.shards
    outer, inner = _outer(layout, layout.batch), without(layout.batch, layout.outer)
    own = _padded_shape(call)[0] // layout.size(inner)
    found = find_documents(segment_ids, (own, tokens))
    real, row = found.real, found.row + (lax.axis_index(inner) * own if inner else 0)
    length *= layout.size(_outer(layout, shards.axes))
    if _padded_shape(call) != call.shape[:2]:
        real &= (row < batch) & (found.index < length)
    row += lax.axis_index(outer) * batch if outer else 0
    shape, packed = (batch * layout.size(outer), length), segment_ids is not None
    extent = Extent(shape, packed, layout.token_axes, shards.axes, shards.count, shards.per_device)
    return dataclasses.replace(found, real=real, row=row, extent=extent)


def _padded_shape(call: _Call) -> tuple[int, int]:
    layout, (batch, length, *_) = call.layout, call.shape
    outer = _outer(layout, layout.shards.axes)
    pieces = layout.shards.count // layout.size(outer)
    require(
        not (outer and length % pieces),
        f"your shard_map leaves {length} tokens of each sequence, which {pieces} must divide",
    )
    return round_up(batch, layout.size(without(layout.batch, layout.outer))), round_up(
        length, pieces
    )


def _depth(layout: Layout, name: str) -> int:
    """0 where the caller has split the tokens, 1 on other manual axes, and 2 on the rest."""
    return (name not in layout.outer) + (name not in layout.mesh.manual_axes)


def _outer(layout: Layout, names: Names) -> Names:
    return tuple(name for name in names if name in layout.outer)


def _by_spec(function: Callable[..., Any], specs: Any, trees: Any) -> Any:
    def apply(spec: PartitionSpec, tree: Any) -> Any:
        for axis, names in enumerate(spec):
            tree = function(tree, axis, tuple(jax.tree.leaves(names))) if names else tree
        return tree

    return jax.tree.map(apply, specs, trees)


def _join(tree: Any, axis: int, names: Names) -> Any:
    return lax.all_gather(vary(tree, names), names, axis=axis, tiled=True, to="invarying")


def _spec_of(x: Any, mesh: Any) -> PartitionSpec | None:
    if mesh.explicit_axes:
        return jax.typeof(x).sharding.spec
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    is_here = isinstance(sharding, NamedSharding) and sharding.mesh.shape == mesh.shape
    return sharding.spec if sharding is not None and is_here and not mesh.manual_axes else None


def _pad(x: jax.Array, axis: int, size: int) -> jax.Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = pad_axis(jax.random.key_data(x), axis, size)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return pad_axis(x, axis, size)
