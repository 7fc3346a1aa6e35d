"""Routing replay: the discrete choices of a forward pass, recorded and taken again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from moe_jax.documents import Documents, find_documents
from moe_jax.errors import InputError, require, require_ids
from moe_jax.models.config import ModelConfig


class Selections(NamedTuple):
    """What the routers and indexers chose, each as [batch, seq, layers that choose, k].

    Padding has -1. A replay chooses afresh where a token has only -1, or a field is None.
    """

    experts: Int[Array, "batch seq moe_layers top_k"] | None = None
    """Before a capacity drops any."""
    entries: Int[Array, "batch seq sparse_layers index_top_k"] | None = None
    """What each indexer picked, counted from the document's first entry, and then -1."""

    def of_layer(self, config: ModelConfig, layer: Array | int) -> "Selections":
        """Each [batch, seq, k]. A layer that makes no such choice gets some other layer's."""

        def pick(ids: Any, widths: np.ndarray) -> Any:
            if ids is not None:
                return ids.take(jnp.asarray(np.cumsum(widths > 0) - 1)[layer], axis=2, mode="clip")

        return Selections(*map(pick, self, _widths(config)))

    def layers_last(self) -> "Selections":
        """From [layers, batch, seq, k], as layers stack them."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), self)


def as_selections(choices: Any) -> Selections:
    """Of arrays. A bare array is the experts."""
    fields: Any = choices if isinstance(choices, Selections) else [choices]
    try:
        fields = [x if x is None or isinstance(x, jax.Array) else np.asarray(x) for x in fields]
    except (ValueError, TypeError) as error:
        raise InputError(
            f"choices must be a Selections of arrays, or one array: {error}"
        ) from error
    return Selections(*fields)


def selection_shapes(config: ModelConfig, batch: int, length: int) -> list[tuple[int, ...] | None]:
    """Of each field; None where the model makes no such choice."""
    shapes = ((batch, length, int((k > 0).sum()), int(k.max())) for k in _widths(config))
    return [shape if shape[-1] else None for shape in shapes]


def _widths(config: ModelConfig) -> np.ndarray:
    """[2, layers]: how many experts, and how many entries, a token chooses."""
    specs = config.layer_specs()
    return np.array([(x.router.width if x.router else 0, x.attention.num_choices) for x in specs]).T


def check_replay(replay: Any, config: Any, shape: Any, segment_ids: Any) -> Selections:
    """Values that `jit` hides are left to `is_faulty`."""
    replay, shapes = as_selections(replay), selection_shapes(config, *shape)
    for name, ids, wanted in zip(replay._fields, replay, shapes, strict=True):
        if ids is not None:
            require(wanted, f"replay has {name}, and this model chooses none")
            require(
                ids.shape == wanted,
                f"replay's {name} must be [batch, seq, layers that choose, top_k] = {wanted}, "
                f"got {ids.shape}",
            )
            stop = config.router.total_experts if name == "experts" else shape[1]
            require_ids(f"replay's {name}", ids, stop, start=-1)
    if all(map(_is_at_hand, jax.tree.leaves((replay, segment_ids)))):
        on_host, segment_ids = jax.device_get((replay, segment_ids))
        with jax.ensure_compile_time_eval():
            documents = jax.device_get(find_documents(segment_ids, shape))
        faults = _find_faults(on_host, config, documents, np)
        if on_host.experts is not None:
            has_any = (on_host.experts >= 0).any((2, 3))
            spills = (has_any & ~documents.real).any(1, keepdims=True)
            shifted = "looks shifted: it has experts on padding, and none"
            faults[shifted] = spills & documents.real & ~has_any
        for fault, where in faults.items():
            if where.any():
                row, token = np.argwhere(where)[0]
                raise InputError(f"replay {fault} at (row, token) ({row}, {token})")
    return jax.tree.map(lambda x: x.astype(np.int32), replay)


def is_faulty(replay: Selections, config: ModelConfig, own: Documents) -> Bool[Array, "batch seq"]:
    return jnp.stack(list(_find_faults(replay, config, own, jnp).values())).any(0)


def _find_faults(replay: Selections, config: Any, documents: Documents, xp: Any) -> dict[str, Any]:
    """The tokens that have each fault. `xp` is NumPy or JAX's."""
    faults = {}
    if (experts := replay.experts) is not None:
        faults["names an expert that does not exist"] = experts >= config.router.total_experts
    if (entries := replay.entries) is not None:
        choosing = (x.attention for x in config.layer_specs() if x.attention.num_choices)
        seen = xp.stack([x.selectable(documents.index - documents.start) for x in choosing], -1)
        faults["names an entry that the token cannot see"] = entries >= seen[..., None]
    for name, ids in zip(replay._fields, replay, strict=True):
        if ids is not None:
            ids = xp.sort(ids)
            faults[f"has {name} below -1"] = ids[..., :1] < -1
            faults[f"repeats one of the {name}"] = (xp.diff(ids) == 0) & (ids[..., 1:] >= 0)
    return {fault: where.any((2, 3)) & documents.real for fault, where in faults.items()}


def _is_at_hand(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)
