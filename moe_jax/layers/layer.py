"""The contract that every layer keeps, and how its weights are made."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax._compat import let_tabulate_show_records, standard_promotion
from moe_jax.errors import InputError, require, require_shape
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.sharding import Axes, Context, Layout, Results, Split, gather_weights, run_sharded
from moe_jax.sharding.params import ShardedModule, Splits, new_weight

Initializer = Callable[..., Array]

let_tabulate_show_records()


class Init(NamedTuple):
    """Makes a layer's weights, each device its own part of the same values."""

    rngs: nnx.Rngs
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    axes: Axes | None = None
    norm_eps: float = 1e-6

    def matrix(self, shape: tuple[int, ...], splits: Splits = (), **options: Any) -> nnx.Param:
        """[..., inputs, outputs]. Without `splits`, only FSDP splits it."""
        draw = drawing(_matrices, self.kernel_init, shape, jnp.dtype(self.param_dtype))
        splits = splits or (Split("fsdp", shape[-2]), None)
        return new_weight(Partial(draw, self.rngs.params()), splits, self.axes, **options)

    def table(self, rows: int, d_model: int) -> nnx.Param:
        """An embedding or a head, whose fan-in is its last dimension."""
        draw = drawing(_table, self.kernel_init, (rows, d_model), jnp.dtype(self.param_dtype))
        splits = Split("tensor", rows), model_split(d_model)
        return new_weight(Partial(draw, self.rngs.params()), splits, self.axes)

    def zeros(self, shape: tuple[int, ...], splits: Splits, **options: Any) -> nnx.Param:
        draw = drawing(jnp.zeros, shape, jnp.dtype(self.param_dtype))
        return new_weight(Partial(draw), splits, self.axes, **options)

    @property
    def in_float32(self) -> "Init":
        return self._replace(param_dtype=jnp.float32)


def model_split(d_model: int) -> Split:
    return Split("fsdp", d_model, "d_model")


class Layer(ShardedModule):
    """The base of every layer: `y, stats = layer(x, segment_ids)`, with [..., seq, d_model].

    A new layer defines `create_weights` and `forward`, and for decoding `init_cache`.

    Args:
        dtype: of the computation and the output; None follows the input.
        kernel_init: a Flax initializer for each [inputs, outputs] matrix. None is normal, with
            a variance of one over the fan-in.
        axes: the roles of the mesh's axes, if it is not from `make_mesh`.
        implementation: the kernels, by name. None picks them for the device.
    """

    lora_target: ClassVar[str | None] = None
    is_tokenwise: ClassVar[bool] = False
    """Whether a token's result does not depend on where its neighbours are held."""

    def __init__(
        self,
        d_model: int,
        config: Any = None,
        *,
        norm_eps: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.d_model, self.config, self.dtype = d_model, config, dtype
        self.axes, self.implementation = axes, implementation
        self.create_weights(Init(rngs, param_dtype, kernel_init, axes, norm_eps))

    def create_weights(self, init: Init) -> None:
        """Sets the layer's variables and submodules."""

    def forward(self, x: Array, ctx: Context, cache: Any) -> tuple[Any, Any, Any]:
        """The layer's work, on one device's [batch, own, d_model] tokens, with zeros on padding.

        Returns the output; the stats of the global batch, or None; and the next cache, which
        is None outside decoding.
        """
        raise NotImplementedError

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Any:
        """Room for `capacity` tokens: a pytree of [batch, ...] arrays, with a field `length`."""
        raise InputError(f"{type(self).__name__} cannot decode: it has no init_cache")

    def __call__(
        self,
        x: Float[ArrayLike, "*batch seq d_model"],
        segment_ids: Int[ArrayLike, "*batch seq"] | Context | None = None,
        *,
        record: bool = False,
    ) -> tuple[Any, Any]:
        """Returns the output and the stats, which with `record` have the layer's `choices`.

        A layer or model that holds this one passes its `Context` in place of `segment_ids`.
        """
        return self._call(x, segment_ids, record=record)

    def decode(
        self,
        x: Float[ArrayLike, "batch seq d_model"],
        cache: Any,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], Any]:
        """Continues each sequence's document. One that overruns the cache gives NaN."""
        return self._call(x, segment_ids, cache=cache)

    @standard_promotion()
    def _call(self, x: Any, segment_ids: Any, by_token: Any = None, **options: Any) -> Any:
        x = x if isinstance(x, jax.Array) else jnp.asarray(x)
        x = x if self.dtype is None else x.astype(self.dtype)
        given = {name: value for name, value in (by_token or {}).items() if value is not None}
        if not isinstance(ctx := segment_ids, Context):
            return self._enter(x, segment_ids, given, **options)

        # The caller is on a device already.
        require(options.get("key") is None, "with a Context, the noise comes from ctx.keys")
        if options.get("train") is not None:
            given["train"] = options["train"]
        ctx, cache = ctx.replace(**given, cache=None), ctx.cache
        if cache is None:
            return self.forward(x, ctx, None)[:2]
        y, stats, cache = self.forward(x, ctx.after(cache.length), cache)
        return y, (stats, cache)

    def _enter(self, x: Array, ids: Any, by_token: Any, cache: Any = None, **options: Any) -> Any:
        """Runs `forward` on each device's part of the caller's arrays."""
        require(
            x.shape[-1:] == (self.d_model,) and x.size,
            f"x must be [..., {self.d_model}] with at least one token, got {x.shape}",
        )
        require(jnp.issubdtype(x.dtype, jnp.floating), f"x must be floating-point, got {x.dtype}")
        tokens, layout = x.shape[:-1], Layout.of(self.axes, self, x)
        if cache is not None:
            layout = layout.for_decoding()
        elif self.is_tokenwise and len(tokens) < 2:  # One sequence, for all devices to share.
            layout = layout.replace(batch=(), context=layout.batch + layout.context, zigzag=False)
        elif self.is_tokenwise:
            layout = layout.replace(zigzag=False)

        if ids is not None:
            ids = ids if hasattr(ids, "shape") else np.array(ids)
            require_shape("segment_ids", ids, tokens)
        batch = math.prod(tokens[:-1]), math.prod(tokens[-1:])
        x, ids, by_token = _reshape((x, ids, by_token), tokens, batch)
        results = run_sharded(
            _on_device,
            self,
            layout,
            x,
            segment_ids=ids,
            whole={"token_ids": by_token.pop("token_ids", None)},
            by_token={"x": x, **by_token},
            by_sequence={"cache": cache},
            **options,
        )
        y, choices = _reshape(results.by_token, batch, tokens)
        if cache is not None:
            return y, results.by_sequence
        stats = results.shared
        return y, stats if choices is None else dataclasses.replace(stats, choices=choices)

    def _lora_slots(self) -> Iterator[tuple[Any, str, nnx.Param]]:
        """Each adapter's owner, its attribute there, and the matrix that it adapts."""
        for _, child in nnx.iter_children(self):
            if hasattr(child, "adapter"):
                yield child, "adapter", child.kernel


class LayerConfig:
    """The base of a frozen dataclass that describes a `Decoder`'s attention, and builds it."""

    kind: Any = "custom"

    def build(self, d_model: int, **options: Any) -> Layer:
        """The layer, given `Layer`'s keyword arguments."""
        raise NotImplementedError

    def variant(self, kind: str) -> "LayerConfig":
        """The config of a layer that `attention_cycle` calls `kind`."""
        raise InputError(f"attention of kind {self.kind!r} has no variant {kind!r}")

    def at_layer(self, layer: int) -> "LayerConfig":
        """The config of that layer of a `Decoder`, where this one describes all of them."""
        return self

    def for_mtp(self) -> "LayerConfig":
        return self

    def flops(self, seen: Int[np.ndarray, " seq"]) -> dict[str, float]:
        """Per token and by kernel, in the forward pass, where queries follow `seen` tokens."""
        return {}

    def canonical(self) -> dict[str, Any]:
        """The settings that decide the outputs, with defaults spelled out."""
        return dataclasses.asdict(self)  # type: ignore[call-overload]

    @property
    def num_choices(self) -> int:
        """How many keys each token selects, for `record` and `replay`."""
        return 0

    @property
    def reuses_choices(self) -> bool:
        """Whether the layer reads `ctx.earlier_choices`."""
        return False

    def selectable(self, position: Any) -> Any:
        """How many keys a token at that position selects from."""
        return position + 1


def run_layer(layer: Any, x: Array, ctx: Context, cache: Any = None) -> tuple[Any, Any, Any, Any]:
    """On a device: the output, stats, choices and cache, by way of any subclass's `__call__`."""
    with _unchanged(layer):
        y, stats = layer(ctx.documents.zero_padding(x), ctx.replace(cache=cache))
    stats, cache = (stats, None) if cache is None else stats
    return y, *_split_choices(stats), cache


@contextlib.contextmanager
def _unchanged(layer: Any) -> Iterator[None]:
    """A device works on a copy, so a dropout in it would repeat one mask for ever."""
    before = jax.tree.leaves(layer)
    yield
    require(
        list(map(id, before)) == list(map(id, jax.tree.leaves(layer))),
        f"{type(layer).__name__} changed its own state, which would be lost: return it in the "
        "stats or the cache, and draw noise from ctx.keys",
    )


def _reshape(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    """Changes each array's leading dimensions."""
    return (
        tree if old == new else jax.tree.map(lambda a: a.reshape(new + a.shape[len(old) :]), tree)
    )


def _split_choices(stats: Any) -> tuple[Any, Any]:
    """Choices belong to a device's tokens, and the other stats to the whole batch."""
    choices = getattr(stats, "choices", None)
    return stats if choices is None else dataclasses.replace(stats, choices=None), choices


def _on_device(layer: Layer, ctx: Context, x: Array, record: bool = False) -> Results:
    layer = gather_weights(layer, ctx.layout, x.dtype)
    if ctx.cache is not None:
        y, _, _, cache = run_layer(layer, x, ctx, ctx.cache)
        return Results((y, None), cache)
    with _unchanged(layer):
        y, stats, _ = layer.forward(ctx.documents.zero_padding(x), ctx, None)
    stats, choices = _split_choices(stats)
    return Results((y, choices if record else None), shared=stats)


# One function for each shape, so that jit compiles it once.
drawing = functools.cache(functools.partial)


def _matrices(initializer: Initializer | None, shape: Any, dtype: Any, key: Array) -> Array:
    if initializer is None:
        return (jax.random.normal(key, shape, jnp.float32) * shape[-2] ** -0.5).astype(dtype)
    keys = jax.random.split(key, math.prod(shape[:-2]))
    return jax.vmap(lambda key: initializer(key, shape[-2:], dtype))(keys).reshape(shape)


def _table(initializer: Initializer | None, shape: Any, dtype: Any, key: Array) -> Array:
    if initializer is None:
        return (jax.random.normal(key, shape, jnp.float32) * shape[1] ** -0.5).astype(dtype)
    return initializer(key, shape[::-1], dtype).T
