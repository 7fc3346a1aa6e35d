"""The routed experts that inference servers return."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from moe_jax.documents import checked_segment_ids
from moe_jax.errors import InputError, require, require_ids
from moe_jax.models.config import ModelConfig
from moe_jax.models.replay import Selections, check_replay


def served_selections(
    routed_experts: Sequence[ArrayLike | str | bytes], config: ModelConfig, segment_ids: ArrayLike
) -> Selections:
    """Turns the experts that vLLM or SGLang report into a `replay` for training.

    Args:
        routed_experts: a record for each document, in order. A record is [tokens, layers, top_k],
            with or without the last token and the dense layers. It may be base64 text: of a .npy
            file, as from vLLM, or of all layers' int32, as from SGLang.
        segment_ids: [batch, seq] the documents of the training batch, which may be packed.

    Returns:
        Selections whose `experts` are [batch, seq, MoE layers, top_k].
    """
    ids, router = np.asarray(segment_ids), config.router
    if router is None:
        raise InputError("this model has no experts to replay")
    require(ids.ndim == 2, f"segment_ids must be [batch, seq], got {ids.shape}")
    checked_segment_ids(ids, ids.shape)
    edges = np.diff(ids, axis=1, prepend=0, append=0) != 0
    starts, lasts = (np.argwhere(edge & (ids != 0)) for edge in (edges[:, :-1], edges[:, 1:]))
    require(
        len(routed_experts) == len(starts),
        f"segment_ids has {len(starts)} documents, and routed_experts {len(routed_experts)}",
    )
    layers = [i for i, spec in enumerate(config.layer_specs()) if spec.router]
    experts = np.full((*ids.shape, len(layers), router.top_k), -1, np.int32)
    for i, ((row, start), (_, last)) in enumerate(zip(starts, lasts, strict=True)):
        name, length, record = f"routed_experts[{i}]", last - start + 1, routed_experts[i]
        if isinstance(record, str | bytes):
            record = _decode(name, record, (-1, config.num_layers, router.top_k), layers)
        record = np.asarray(record)
        require(
            record.shape[1:]
            in [(count, router.top_k) for count in (config.num_layers, len(layers))]
            and len(record) in (length - 1, length),
            f"{name} must have shape ({length - 1} or {length}, {config.num_layers}, "
            f"{router.top_k}) for a document of {length} tokens, got {record.shape}",
        )
        record = record[:, layers] if record.shape[1] == config.num_layers else record
        require_ids(name, record, router.total_experts, start=-1)
        experts[row, start : start + len(record)] = record
    return check_replay(experts, config, ids.shape, ids)


def _decode(name: str, text: str | bytes, shape: tuple[int, ...], routed: list[int]) -> np.ndarray:
    try:
        data = base64.b64decode(text, validate=True)
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            return np.load(io.BytesIO(data))
        record = np.frombuffer(data, "<i4").reshape(shape)
    except (ValueError, EOFError) as error:
        raise InputError(f"{name} is not a base64 array of shape {shape}: {error}") from error
    # Bare numbers carry no shape, and those of the MoE layers alone may happen to fit this one.
    require((np.delete(record, routed, axis=1) <= 0).all(), f"{name} has experts in a dense layer")
    return record
