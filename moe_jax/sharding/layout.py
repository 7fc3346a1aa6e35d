"""Which part of a batch each device holds, and the collectives of tensor parallelism."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Key

from moe_jax._compat import check_vma, vmapped_mesh_axes
from moe_jax.documents import Documents, find_documents
from moe_jax.errors import InputError, require
from moe_jax.manual_axes import vary, varying_axes
from moe_jax.routing import Routing
from moe_jax.sharding.context_parallel import SequenceShards
from moe_jax.sharding.exchange.config import ExchangeConfig
from moe_jax.sharding.mesh import NO_MESH, Axes, Names, current_mesh, find_roles, without


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh's axes by role, without those of size 1. The default is one device.

    Between sublayers every device holds tokens of its own: the batch is split over `batch`,
    and each sequence over `context` and then `tensor`.
    """

    mesh: Any = NO_MESH
    batch: Names = ()
    fsdp: Names = ()
    expert: Names = ()
    context: Names = ()
    tensor: Names = ()
    zigzag: bool = False
    exchange: ExchangeConfig = ExchangeConfig()  # noqa: RUF009 (frozen)
    stored_tensor: Names = ()
    """How weights are stored, which in decoding is not how they are used."""
    spare_fsdp: Names = ()
    """The expert axes, which also split the weights outside the experts that they divide."""
    pipeline: Names = ()
    """Outside the stages these are batch axes, which split weights as the spare ones do."""
    outer: Names = ()
    """The axes over which the caller's own `shard_map` has already split the tokens."""
    check_vma: bool = True
    invariant: bool = False
    shares_tokens: bool = False
    """In decoding: the tensor axes split only weights, and their devices hold the same tokens."""

    @classmethod
    def of(cls, axes: Axes | None, weights: Any = None, tokens: Any = None) -> "Layout":
        """On the current mesh, or else on that of the `weights`."""
        leaves, mesh = jax.tree.leaves(weights), current_mesh()
        if not mesh.empty:
            return cls._on(mesh, axes, leaves, tokens)
        if not leaves or (mesh := jax.typeof(leaves[0]).sharding.mesh).size <= 1:
            return cls()
        require(
            not mesh.explicit_axes,
            "these weights lie on an Explicit mesh: call them under its jax.set_mesh",
        )
        try:
            return cls._on(mesh, axes, leaves, tokens)
        except InputError as error:
            # Weights may simply be replicated there, and under jit nothing tells.
            if not all(getattr(x, "is_fully_replicated", False) for x in leaves):
                warnings.warn(f"every device will hold all the weights, as {error}", stacklevel=2)
            return cls()

    @classmethod
    def _on(cls, mesh: Any, axes: Axes | None, weights: Any, tokens: Any) -> "Layout":
        require(
            not (mesh.explicit_axes and mesh.auto_axes),
            f"the mesh mixes axis types: Explicit {mesh.explicit_axes} and Auto {mesh.auto_axes}",
        )
        manual, vmapped = mesh.manual_axes, vmapped_mesh_axes()
        roles, are_given = find_roles(axes, mesh.axis_names)
        # A pipeline inside the caller's shard_map or vmap is the caller's own.
        roles["pipeline"] = without(roles["pipeline"], manual, vmapped)
        unused = [name for name, size in mesh.shape.items() if size == 1]
        unnamed = without(mesh.axis_names, sum(roles.values(), ()), unused, vmapped)
        require(
            are_given or not without(unnamed, manual),
            f"the mesh's axes ({', '.join(without(unnamed, manual))}) are not make_mesh's: give "
            "their roles in axes=Axes(...), or in Flax's logical axis rules",
        )
        roles = {role: without(names, unused) for role, names in roles.items()}
        for name in vmapped.intersection(roles["expert"] + roles["context"] + roles["tensor"]):
            raise InputError(f"vmap has taken the axis {name!r}, which this layer splits over")
        for role in ("expert", "tensor"):
            require(
                without(roles[role], manual) in ((), roles[role]),
                f"the {role} axes {roles[role]} must be all manual, or none of them",
            )
        outer = varying_axes(tokens) if check_vma.value else set(manual)
        require(
            check_vma.value or not outer.intersection(roles["tensor"]),
            f"without check_vma nothing tells whether {roles['tensor']} splits the tokens",
        )
        if check_vma.value and not are_given:  # An axis that splits only tokens is data parallel.
            roles["batch"] += tuple(x for x in unnamed if x in outer - varying_axes(weights))

        roles = {role: without(names, vmapped) for role, names in roles.items()}
        batch = dict.fromkeys(roles["batch"] + roles["pipeline"] + roles["fsdp"] + roles["expert"])
        roles["batch"] = without(batch, roles["context"], roles["tensor"])
        return cls(
            mesh,
            **roles,
            zigzag=bool(axes and axes.zigzag and roles["context"]),
            exchange=(axes or Axes()).exchange,
            stored_tensor=roles["tensor"],
            spare_fsdp=roles["expert"],
            outer=tuple(name for name in manual if name in outer),
            # Not every primitive keeps its types right under a vmap over mesh axes.
            check_vma=check_vma.value if manual else not vmapped,
            invariant=False,
            shares_tokens=False,
        )

    def replace(self, **changes: Any) -> "Layout":
        return dataclasses.replace(self, **changes)

    def for_decoding(self) -> "Layout":
        """For a cache with all heads: there is no sequence to split, so all axes split the batch.

        Weights are gathered over the expert axes on entry, and over the others by each layer.
        """
        return self.replace(batch=self.axes, context=(), tensor=(), spare_fsdp=(), zigzag=False)

    def in_stage(self) -> "Layout":
        """A stage has micro-batches to itself, and has gathered its weights over the spare axes."""
        return self.replace(batch=without(self.batch, self.pipeline), pipeline=(), spare_fsdp=())

    @property
    def axes(self) -> Names:
        return self.batch + self.context + self.tensor

    @property
    def token_axes(self) -> Names:
        """Those along which devices hold different tokens."""
        return self.batch + self.context + self.tensor * (not self.shares_tokens)

    def size(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def batch_spec(self, batch: int) -> jax.P:
        """For an array that is not padded, and so is split only if the mesh divides it."""
        names = without(self.batch, self.mesh.manual_axes)
        return jax.P(names) if names and batch % self.size(names) == 0 else jax.P()

    @property
    def shards(self) -> SequenceShards:
        """The pieces of a sequence that devices hold."""
        sizes = tuple(self.mesh.shape.items())
        tensor = () if self.shares_tokens else self.tensor
        return SequenceShards(sizes, self.context, tensor, self.zigzag)

    def gather_tokens(self, x: Float[Array, "batch own *rest"]) -> Float[Array, "batch seq *rest"]:
        """The tokens of all devices that split a sublayer's weights between them."""
        if not self.tensor or self.shares_tokens:
            return x
        gathered = lax.all_gather(self.shards.split(x), self.tensor, axis=2, tiled=True)
        return lax.collapse(gathered, 1, 3)

    def scatter_tokens(self, y: Float[Array, "batch seq *rest"]) -> Float[Array, "batch own *rest"]:
        """Adds up those devices' partial results, and returns to each its own tokens."""
        if not self.tensor:
            return y
        if self.shares_tokens:
            return vary(lax.psum(vary(y, self.tensor), self.tensor), self.tensor)
        own = lax.psum_scatter(self.shards.split(y), self.tensor, scatter_dimension=2, tiled=True)
        return lax.collapse(own, 1, 3)

    def all_heads(self, x: Float[Array, "batch seq own *d"]) -> Float[Array, "batch own heads *d"]:
        """From some heads of the gathered tokens to all heads of the device's own."""
        if not self.tensor:
            return x
        own = lax.all_to_all(self.shards.split(x), self.tensor, 2, 3, tiled=True)
        return lax.collapse(own, 1, 3)

    def own_key_heads(self, kv: Array, num_heads: int, num_kv_heads: int) -> Array:
        """Key heads that the mesh does not divide are on every device: picks those it reads."""
        if num_kv_heads % (devices := self.size(self.tensor)) == 0:
            return kv
        own, group = num_heads // devices, num_heads // num_kv_heads
        step = own // count_own_key_heads(num_heads, num_kv_heads, devices)
        query_heads = self.tensor_index * own + jnp.arange(0, own, step)
        return kv[:, :, query_heads // group]

    @property
    def tensor_index(self) -> Array:
        return lax.axis_index(self.tensor) if self.tensor else jnp.int32(0)


def count_own_key_heads(num_heads: int, num_kv_heads: int, devices: int) -> int:
    """How many `Layout.own_key_heads` gives, where so many devices split the heads."""
    own = num_heads // devices
    return own // math.gcd(own, num_heads // num_kv_heads)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a layer knows of the [batch, own] tokens on its device, beside their values.

    `documents` has their `position`, and which are `real`. `layout` has the mesh's axes.
    """

    sequences: Documents
    """Of the device's sequences, whole. A few integers per token save exchanging them."""
    layout: Layout = Layout()
    token_ids: Int[Array, "batch seq"] | None = None
    """Of whole sequences too."""
    keys: Key[Array, " batch"] | None = None
    replay: Any = None
    """Recorded choices for the device's own tokens, to take instead of selecting."""
    earlier_choices: Int[Array, "batch own k"] | None = None
    """Those of the last attention that selected, for layers that share them."""
    shared_entries: Any = None
    """In DeepSeek-V4.1: the compressed keys that earlier layers made, and what they chose there."""
    routing: Routing | None = None
    """The caller's own, in place of the router's."""
    cache: Any = None
    """Carries a cache through a layer's `__call__` to its `forward`."""
    train: bool | None = dataclasses.field(default=None, metadata={"static": True})
    fill_gaps: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether a token for which `replay` has no expert selects its own."""

    def replace(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, **changes)

    @property
    def documents(self) -> Documents:
        """Of the device's own tokens."""
        return self.layout.shards.take(self.sequences)

    @property
    def gathered(self) -> "Context":
        """For the tokens that `layout.gather_tokens` gives."""
        return self.replace(layout=self.layout.replace(tensor=()))

    def after(self, length: Int[Array, " batch"]) -> "Context":
        """In decoding: each sequence's real tokens continue a document of that `length`."""
        found = self.sequences
        index, start = length[:, None] + found.real_before, jnp.zeros_like(found.start)
        return self.replace(sequences=dataclasses.replace(found, index=index, start=start))

    def with_tokens(self, ids: Int[Array, "batch seq"], segment_ids: Array) -> "Context":
        """Other tokens in the same sequences; and, where those are not split, another length."""
        found, extent = find_documents(segment_ids, ids.shape), self.sequences.extent
        shape = extent.shape if extent.row_axes else (extent.shape[0], ids.shape[1])
        row = jnp.broadcast_to(self.sequences.row[:, :1], ids.shape)
        found = dataclasses.replace(
            found, row=row, extent=extent._replace(shape=shape, packed=True)
        )
        axes = self.layout.axes if self.layout.shares_tokens else self.layout.batch
        return self.replace(sequences=vary(found, axes), token_ids=ids, replay=None)
