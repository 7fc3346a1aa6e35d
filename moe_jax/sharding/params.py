"""Where weights lie on the mesh, as Flax's `out_sharding` metadata, and their gathering."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax._compat import lazily_sharded
from moe_jax.errors import require
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.quantized import QuantizedMatrix, is_quantized
from moe_jax.manual_axes import vary, varying_axes
from moe_jax.sharding.layout import Layout
from moe_jax.sharding.mesh import (
    Axes,
    Names,
    current_mesh,
    describe_mesh,
    find_roles,
    own_part,
    place,
    without,
)

Tree = TypeVar("Tree")


class Split(NamedTuple):
    """A dimension made of `units` equal parts, which the mesh axes of `role` share out."""

    role: Literal["expert", "tensor", "fsdp", "lookup"]
    """"lookup" is for a table too large to gather: see `lookup_axes`."""
    units: int
    name: str | None = None
    """Of the config's field, for the error if the mesh does not divide it. Without a name,
    the dimension then stays whole."""


Splits = tuple[Split | None, ...]


@dataclasses.dataclass(frozen=True)
class LogicalSharding:
    """A weight's `out_sharding`. Flax iterates over it, and gets the axes of the current mesh.

    It compares equal on all meshes, so that their states have one tree structure.
    """

    splits: Splits
    shape: tuple[int, ...]
    exact: bool = True
    """Whether the weight is gathered as it is stored, not in the dtype of the computation."""
    stacked: int = 0
    """Dimensions before those of `splits`, which stack layers."""
    axes: Axes | None = dataclasses.field(default=None, compare=False)
    created_on: Layout = dataclasses.field(default=Layout(), compare=False)

    def __iter__(self) -> Iterator[Names | None]:
        layout = self.created_on if current_mesh().empty else Layout.of(self.axes)
        if layout.mesh.empty:  # Names every axis, for whichever mesh comes.
            roles = find_roles(self.axes, None)[0]
            names = tuple(set(sum(roles.values(), ())))
            layout = Layout(AbstractMesh((1,) * len(names), names), (), roles["fsdp"]).replace(
                expert=roles["expert"], spare_fsdp=roles["expert"], stored_tensor=roles["tensor"]
            )
        return iter(_entries([()] * self.stacked + _mesh_axes(self.splits, layout)))

    def __repr__(self) -> str:
        return repr((None,) * self.stacked + tuple(split and split.role for split in self.splits))


class ShardedModule(nnx.Module):
    """Remembers how its weights are split, so that one put in their place is split the same way.

    A layer adds up its devices' results, and so relies on each having only its own part.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        known = dict(getattr(self, "shardings", ()))
        if name in known and value is not None:
            require(_is_variable(value), f"{type(self).__name__}.{name} must be an nnx.Variable")
            value = annotated(value, known[name])
        elif sharding := sharding_of(value):
            super().__setattr__("shardings", (*known.items(), (name, sharding)))
        super().__setattr__(name, value)


def annotated(weight: nnx.Variable, sharding: LogicalSharding) -> nnx.Variable:
    """The weight with that metadata, and with any dimensions in front counted as layers."""
    stacked = max(len(getattr(weight.get_raw_value(), "shape", ())) - len(sharding.splits), 0)
    sharding = dataclasses.replace(sharding, stacked=stacked)
    if sharding_of(weight) == sharding:
        return weight
    metadata = {**weight.get_metadata(), "out_sharding": sharding}
    return lazily_sharded(type(weight), weight.get_raw_value(), **metadata)


def with_metadata(tree: Tree) -> Tree:
    """A copy with the metadata that an update may have lost, or stacking outdated."""
    renew = partial(jax.tree.map, is_leaf=_is_variable)
    tree = renew(lambda x: annotated(x, found) if (found := sharding_of(x)) else x, tree)
    for _, layer in nnx.iter_modules(tree) if isinstance(tree, nnx.Module) else ():
        for name, _ in vars(layer).get("shardings", ()):
            setattr(layer, name, getattr(layer, name))
    return tree


def sharding_of(node: Any) -> LogicalSharding | None:
    """From an NNX variable, or from the box in which Linen keeps one."""
    metadata = node.get_metadata() if _is_variable(node) else getattr(node, "metadata", None)
    found = metadata.get("out_sharding") if isinstance(metadata, dict) else None
    return found if isinstance(found, LogicalSharding) else None


def new_weight(
    draw: Callable[[], Array],
    splits: Splits,
    axes: Axes | None,
    *,
    exact: bool = False,
    kind: type[nnx.Param] = nnx.Param,
) -> nnx.Param:
    """Each device computes only its part of `draw()`, which is a `jax.tree_util.Partial`."""
    layout, shape = Layout.of(axes), jax.eval_shape(draw).shape
    values = _draw(draw, _spec(splits, shape, layout, layout.mesh.manual_axes), layout.mesh)
    abstract = layout.replace(mesh=layout.mesh.abstract_mesh)
    stacked = len(shape) - len(splits)
    sharding = LogicalSharding(splits, shape[stacked:], exact, stacked, axes, abstract)
    return lazily_sharded(kind, values, out_sharding=sharding)


@partial(jax.jit, static_argnums=(1, 2))
def _draw(draw: Callable[[], Array], spec: PartitionSpec, mesh: Any) -> Array:
    return place(draw(), spec, mesh)


def weight_specs(tree: Any, layout: Layout) -> Any:
    """A `PartitionSpec` for each array, over the axes that are not manual yet."""

    def spec(node: Any, x: Any) -> PartitionSpec:
        splits = found.splits if (found := sharding_of(node)) else ()
        return _spec(splits, x.shape, layout, layout.mesh.manual_axes)

    return _map_weights(spec, tree)


def narrowed_dtypes(tree: Any, dtype: DTypeLike | None) -> Any:
    """For each array, the dtype in which `gather_weights` would send it."""
    whole = LogicalSharding((), ())
    return _map_weights(lambda node, x: _wire(x, sharding_of(node) or whole, dtype), tree)


def weight_shardings(tree: Any, axes: Axes | None = None) -> Any:
    """A sharding on the current mesh for each array, for `jax.device_put` or `out_shardings`.

    Args:
        tree: a module, its state, its optimizer or its Linen variables. A weight of another
            library's layer stays where it is, or else follows its own Flax metadata.
        axes: the roles of the mesh's axes; by default those that each layer was given.
    """
    mesh, device = current_mesh(concrete=True), jnp.zeros(()).sharding

    def sharding(node: Any, x: Any) -> Any:
        now = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
        if found := sharding_of(node):
            spec = _spec(found.splits, x.shape, Layout.of(axes or found.axes))
        elif isinstance(now, NamedSharding) and now.mesh.shape == mesh.shape:
            spec = now.spec
        elif isinstance(node, AxisMetadata):
            spec = node.get_partition_spec()  # type: ignore[attr-defined]
        else:
            spec = jax.tree.leaves(nnx.get_partition_spec(node))[0]
        return NamedSharding(mesh, spec if len(spec) <= x.ndim else PartitionSpec())

    return _map_weights((lambda *_: device) if mesh.empty else sharding, tree)


def gather_weights(tree: Tree, layout: Layout, dtype: DTypeLike | None = None) -> Tree:
    """On a device: weights as a layer computes with them, split only by expert and tensor.

    They travel as `dtype` if that is narrower. Their gradients are summed as they are stored.
    """
    manual = layout.mesh.manual_axes

    def gather(node: Any, x: Array) -> Array:
        if not (sharding := sharding_of(node)):
            return vary(x, layout.axes)
        steps, splits, is_expert = [], sharding.splits, False
        for axis, names in enumerate(_mesh_axes(splits, layout), -len(splits)):
            ours, role = without(names, manual), getattr(splits[axis], "role", None)
            theirs = without(names, ours)
            is_part = bool(manual) and x.shape[axis] * layout.size(ours) != sharding.shape[axis]
            require(
                not is_part
                or (
                    x.shape[axis] * layout.size(names) == sharding.shape[axis]
                    and not (layout.check_vma and without(theirs, varying_axes(x)))
                ),
                f"your shard_map cut a weight of shape {sharding.shape} to {x.shape}. Pass it "
                "whole, or by nnx.get_partition_spec, and give the axes' roles in axes=Axes(...)",
            )
            if role == "fsdp" or (role == "tensor" and not layout.tensor):
                steps += [(x.ndim + axis, step) for step in (ours, theirs * is_part) if step]
            elif not is_part:
                x = own_part(x, x.ndim + axis, theirs)
            is_expert |= role == "expert" and bool(names)
        x = vary(x, layout.axes)
        # Experts are narrowed here too, or the loop over rounds would copy them as stored.
        if not (steps or (is_expert and device_class() != "cpu")):
            return x
        return _gather(x, tuple(steps), _wire(x, sharding, dtype))

    def each(node: Any) -> Any:
        arrays = map(gather, _per_array(node), jax.tree.leaves(node))
        node = jax.tree.unflatten(jax.tree.structure(node), arrays)
        cut = partial(_with_own_inputs, sharding_of(node), layout)
        return jax.tree.map(lambda x: cut(x) if is_quantized(x) else x, node, is_leaf=is_quantized)

    return jax.tree.map(each, tree, is_leaf=_is_variable) if layout.axes or manual else tree


def _per_array(node: Any) -> list[Any]:
    """The variable of each array. A quantised matrix's are split as it is, where they divide."""
    sharding = sharding_of(node)
    if not (sharding and _is_variable(node) and is_quantized(matrix := node.get_raw_value())):
        return [node] * len(jax.tree.leaves(node))
    (*outer, inputs, outputs), (*stack, d_in, d_out) = sharding.splits, sharding.shape

    def part(values: Array, rows: int) -> nnx.Variable:
        split = inputs and Split(inputs.role, math.gcd(inputs.units, rows))
        own: Any = {"splits": (*outer, split, outputs), "shape": (*stack, rows, d_out)}
        return annotated(nnx.Variable(values), dataclasses.replace(sharding, **own))

    groups = d_in // matrix.group_size
    return list(map(part, jax.tree.leaves(matrix), (d_in * matrix.bits // 8, groups, groups)))


def _with_own_inputs(sharding: Any, layout: Layout, matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Where tensor axes cut through groups, a device has all scales, and takes its own here."""
    names, d_in = _mesh_axes(sharding.splits, layout)[-2], sharding.shape[-2]
    if not (names and layout.tensor and sharding.splits[-2].role == "tensor"):
        return matrix
    size = math.gcd(matrix.group_size, d_in // layout.size(names))
    if size == matrix.group_size:
        return matrix
    take = partial(own_part, axis=matrix.ndim - 2, names=names)
    if matrix.shape[-2] == d_in:  # They cut through bytes too.
        matrix = dataclasses.replace(matrix := matrix.unpacked(), codes=take(matrix.codes))
    scales, offsets = (
        take(jnp.repeat(x, matrix.group_size // size, -2)) for x in (matrix.scales, matrix.offsets)
    )
    return dataclasses.replace(matrix, scales=scales, offsets=offsets, group_size=size)


@jax.named_scope("pipeline")
def fetch_stage(layers: Tree, table: np.ndarray, layout: Layout, dtype: DTypeLike | None) -> Tree:
    """On a device: `layers[table[stage]]` of stacked layers, split as `layout.in_stage()` says.

    They travel as `dtype` if that is narrower.
    """

    def fetch(node: Any, x: Array) -> Array:
        sharding = sharding_of(node) or LogicalSharding((), ())
        x = x.astype(_wire(x, sharding, dtype))
        stored, kept = (_mesh_axes(sharding.splits, own) for own in (layout, layout.in_stage()))
        gathered = list(enumerate(map(without, stored, kept), -len(stored)))
        axis = next((i for i, names in gathered if set(layout.pipeline) & set(names)), None)
        if axis is None:
            x = x[jnp.asarray(table)[lax.axis_index(layout.pipeline)]]
        else:
            x = vary(x, layout.pipeline)[table]
            x = lax.all_to_all(x, layout.pipeline, 0, x.ndim + axis, tiled=True)[0]
        steps = ((x.ndim + i, without(names, layout.pipeline)) for i, names in gathered)
        return _all_gather(x, tuple(step for step in steps if step[1]))

    return _map_weights(fetch, layers)


def _wire(x: Array, sharding: LogicalSharding, dtype: DTypeLike | None) -> Any:
    wire = x.dtype if dtype is None or sharding.exact else jnp.dtype(dtype)
    return min(x.dtype, wire, key=lambda t: t.itemsize)


def _all_gather(x: Array, steps: tuple[tuple[int, Names], ...]) -> Array:
    for axis, names in steps:
        x = lax.all_gather(x, names, axis=axis, tiled=True)
    return x


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _gather(x: Array, steps: Any, wire: Any) -> Array:
    return _all_gather(x.astype(wire), steps)


@_gather.defjvp
def _gather_jvp(steps: Any, wire: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _gather(*primals, steps, wire), _all_gather(tangents[0], steps).astype(wire)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _map_weights(function: Callable[[Any, Any], Any], tree: Any) -> Any:
    """`function(variable, array)` in the place of each array."""
    is_module = lambda node: isinstance(node, nnx.Module)  # noqa: E731
    nodes = jax.tree.leaves(
        jax.tree.map(with_metadata, tree, is_leaf=is_module),
        is_leaf=lambda node: isinstance(node, nnx.Variable | AxisMetadata),
    )
    found = [x for node in nodes for x in map(function, _per_array(node), jax.tree.leaves(node))]
    return jax.tree.unflatten(jax.tree.structure(tree), found)


def _spec(splits: Splits, shape: tuple[int, ...], layout: Layout, but: Names = ()) -> PartitionSpec:
    axes = [without(names, but) for names in _mesh_axes(splits, layout)]
    axes = [()] * (len(shape) - len(splits)) + axes
    # An optimizer's factored state has its weight's metadata, but not its shape.
    if len(axes) > len(shape) or any(map(operator.mod, shape, map(layout.size, axes))):
        return PartitionSpec()
    return PartitionSpec(*_entries(axes))


def _entries(axes: list[Names]) -> list[Names | None]:
    """Without trailing Nones, as jit spells its results, or it would trace again."""
    while axes and not axes[-1]:
        axes.pop()
    return [names or None for names in axes]


def fsdp_axes(weight: nnx.Variable, layout: Layout) -> Names:
    """Those over which `gather_weights` would gather it as FSDP does."""
    splits = found.splits if (found := sharding_of(weight)) else ()
    pairs = zip(splits, _mesh_axes(splits, layout), strict=True)
    return next((names for split, names in pairs if split and split.role == "fsdp"), ())


def lookup_axes(units: int, layout: Layout) -> Names:
    """As many of the axes that split weights as divide `units`."""
    names: Names = ()
    for name in dict.fromkeys(layout.expert + layout.fsdp + layout.stored_tensor + layout.pipeline):
        names += (name,) * (units % layout.size((*names, name)) == 0)
    return names


def _mesh_axes(splits: Splits, layout: Layout) -> list[Names]:
    """An axis with several roles splits a weight once, in the first role that applies."""
    stored = {"expert": layout.expert, "tensor": layout.stored_tensor, "fsdp": layout.fsdp}
    chosen = [lookup_axes(x.units, layout) if x and x.role == "lookup" else () for x in splits]
    for role, available in stored.items():
        names = without(available, *chosen)
        for axis, split in enumerate(splits):
            if split is None or split.role != role:
                continue
            sizes = {name: layout.size((name,)) for name in names}
            fits = split.units % layout.size(names) == 0
            require(
                fits or split.name is None,
                f"the mesh ({describe_mesh(sizes)}) must divide {split.name} ({split.units})",
            )
            chosen[axis] = names if fits else ()
            if role == "fsdp":
                for spare in (without(x, *chosen) for x in (layout.spare_fsdp, layout.pipeline)):
                    chosen[axis] += spare * (split.units % layout.size(chosen[axis] + spare) == 0)
    return chosen
