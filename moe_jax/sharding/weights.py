"""Where weights lie on the mesh. Each carries a `Cut` per dimension, which names no mesh."""

import operator
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.errors import require
from moe_jax.manual_axes import vary
from moe_jax.sharding.layout import Layout, Names
from moe_jax.sharding.mesh import Axes, describe_mesh, place

Tree = TypeVar("Tree")


class Cut(NamedTuple):
    """A dimension made of `units` equal parts, which the axes of `role` share out."""

    role: Literal["expert", "tensor", "fsdp"]
    units: int
    name: str | None = None
    """Of the config's field, for the error if the mesh does not divide it. Without a name,
    the dimension then stays whole."""


Cuts = tuple[Cut | None, ...]
"""For an array's last dimensions. Any before them stack layers."""


class ShardedModule(nnx.Module):
    """Remembers how its weights are cut, so that one put in their place is cut the same way.

    A layer adds up its devices' results, and so relies on each having only its own part.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if _cuts(value) and name not in dict(known := getattr(self, "weight_cuts", ())):
            super().__setattr__("weight_cuts", (*known, (name, (value.cuts, value.exact))))
        super().__setattr__(name, value)


def with_cuts(tree: Tree) -> Tree:
    """A copy in which each weight of a `ShardedModule` has its cuts."""
    tree = jax.tree.map(lambda leaf: leaf, tree)
    for _, layer in nnx.iter_modules(tree) if isinstance(tree, nnx.Module) else ():
        for name, (cuts, exact) in getattr(layer, "weight_cuts", ()):
            if _is_variable(weight := getattr(layer, name)):
                weight.set_metadata(cuts=cuts, exact=exact)
            else:
                require(weight is None, f"{type(layer).__name__}.{name} must be an nnx.Variable")
    return tree


def new_weight(
    key: Array | None,
    shape: tuple[int, ...],
    deviation: float,
    cuts: Cuts,
    *,
    param_dtype: DTypeLike,
    axes: Axes | None,
    exact: bool = False,
    kind: type[nnx.Param] = nnx.Param,
) -> nnx.Param:
    """Normal; or zero, without a key. On a mesh each device draws its part of the same values.

    An `exact` weight is gathered as it is stored, not in the dtype of the computation.
    """
    spec = _spec(cuts, shape, Layout.of(axes))
    return kind(_draw(key, shape, deviation, jnp.dtype(param_dtype), spec), cuts=cuts, exact=exact)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw(
    key: Array | None, shape: Any, deviation: float, dtype: Any, spec: PartitionSpec
) -> Array:
    values = jnp.zeros(shape) if key is None else jax.random.normal(key, shape, jnp.float32)
    return place((values * deviation).astype(dtype), spec)


def weight_specs(tree: Any, layout: Layout) -> Any:
    """A `PartitionSpec` for each array of a module, its state, or an optimizer's state."""

    def specs(node: Any) -> Any:
        cuts = _cuts(node)
        return jax.tree.map(lambda x: _spec(cuts, x.shape, layout), node)

    def within(node: Any) -> Any:
        found = jax.tree.map(specs, with_cuts(node), is_leaf=_is_variable)
        return jax.tree.unflatten(jax.tree.structure(node), jax.tree.leaves(found))

    return jax.tree.map(within, tree, is_leaf=lambda x: isinstance(x, nnx.Module | nnx.Variable))


def weight_shardings(tree: Any, axes: Axes | None = None) -> Any:
    """Where the arrays of a module, its state or its optimizer's belong on the current mesh.

    Pass them to `jax.device_put`, or as `out_shardings`. Without a mesh, that is one device.
    `axes` defaults to the module's own; a state has none.
    """
    axes = axes or axes_within(tree)
    specs, mesh = weight_specs(tree, Layout.of(axes)), jax.sharding.get_mesh()
    if mesh.empty:
        device = jnp.zeros(()).sharding
        return jax.tree.map(lambda _: device, specs)
    return jax.tree.map(partial(NamedSharding, mesh), specs)


def axes_within(tree: Any) -> Axes | None:
    """Those that the layers in a module were given."""
    layers = nnx.iter_modules(tree) if isinstance(tree, nnx.Module) else ()
    given = (getattr(layer, "axes", None) for _, layer in layers)
    return next((axes for axes in given if isinstance(axes, Axes)), None)


def gather_weights(tree: Tree, layout: Layout, dtype: DTypeLike | None = None) -> Tree:
    """Inside `shard_map`: weights as a layer computes with them, split by expert and tensor.

    They travel as `dtype` if that is narrower. Their gradients are summed as they are stored.
    """

    def gather(node: Any) -> Any:
        if not _is_variable(node):
            return node
        cuts, (x,) = _cuts(node), jax.tree.leaves(node)
        stored = zip(cuts, _axes_of(cuts, layout), strict=True)
        steps = tuple(
            (x.ndim - len(cuts) + dimension, names)
            for dimension, (cut, names) in enumerate(stored)
            if cut
            and names
            and (cut.role == "fsdp" or (cut.role == "tensor" and not layout.tensor))
        )
        x = vary(x, layout.axes)
        if steps:
            wire = x.dtype if dtype is None or node.exact else jnp.dtype(dtype)
            x = _gather(x, steps, min(x.dtype, wire, key=lambda t: t.itemsize), x.dtype)
        return jax.tree.map(lambda _: x, node)

    return jax.tree.map(gather, tree, is_leaf=_is_variable) if layout.axes else tree


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gather(x: Array, steps: tuple[tuple[int, Names], ...], wire: Any, stored: Any) -> Array:
    x = x.astype(wire)
    for dimension, names in steps:
        x = lax.all_gather(x, names, axis=dimension, tiled=True)
    return x


def _scatter(steps: Any, wire: Any, stored: Any, _: None, gradient: Array) -> tuple[Array]:
    gradient = gradient.astype(stored)
    for dimension, names in reversed(steps):
        gradient = lax.psum_scatter(gradient, names, scatter_dimension=dimension, tiled=True)
    return (gradient,)


_gather.defvjp(lambda *args: (_gather(*args), None), _scatter)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _cuts(node: Any) -> Cuts:
    return getattr(node, "cuts", ()) if _is_variable(node) else ()


def _spec(cuts: Cuts, shape: tuple[int, ...], layout: Layout) -> PartitionSpec:
    by_dimension = [()] * (len(shape) - len(cuts)) + _axes_of(cuts, layout)
    # An optimizer's factored state has its weight's cuts, but not its shape.
    shards = [layout.size(names) for names in by_dimension]
    if len(shards) > len(shape) or any(map(operator.mod, shape, shards)):
        return PartitionSpec()
    entries = [names or None for names in by_dimension]
    while entries and entries[-1] is None:  # As jit spells its results, or it would trace again.
        entries.pop()
    return PartitionSpec(*entries)


def _axes_of(cuts: Cuts, layout: Layout) -> list[Names]:
    """An axis with several roles cuts a weight once, in the first role that applies."""
    stored = {"expert": layout.expert, "tensor": layout.stored_tensor, "fsdp": layout.fsdp}
    chosen: list[Names] = [()] * len(cuts)
    for role, available in stored.items():
        names = tuple(name for name in available if not any(name in used for used in chosen))
        for dimension, cut in enumerate(cuts):
            if cut is None or cut.role != role:
                continue
            sizes = {name: layout.size((name,)) for name in names}
            fits = cut.units % layout.size(names) == 0
            require(
                fits or cut.name is None,
                f"the mesh ({describe_mesh(sizes)}) must divide {cut.name} ({cut.units})",
            )
            chosen[dimension] = names if fits else ()
            if role == "fsdp":
                spare = tuple(x for x in layout.spare_fsdp if not any(x in y for y in chosen))
                divides = cut.units % layout.size(chosen[dimension] + spare) == 0
                chosen[dimension] += spare * divides
    return chosen
