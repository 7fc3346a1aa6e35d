"""Refuses inputs that routing cannot use. Under `jit`, values cannot be checked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.documents import zero_padded_ids
from moe_jax.errors import require, require_ids, require_shape
from moe_jax.routing.config import IGNORE_BIAS_AND_GROUPS, RouterConfig


def check_inputs(
    config: RouterConfig,
    logits: Any,
    bias: Any,
    token_ids: Any,
    hash_table: Any,
    segment_ids: Any,
    replay: Any,
    kernel: Any,
) -> None:
    experts = config.total_experts
    require(
        logits.ndim == 3 and logits.shape[-1] == experts,
        f"logits must be [batch, seq, {experts}], got {logits.shape}",
    )
    require(
        kernel is not None or not config.orthogonal_loss,
        "orthogonal_loss is a function of the router's matrix: pass kernel=",
    )
    if bias is not None:
        require_shape("bias", bias, (experts,))
        require(
            config.select not in IGNORE_BIAS_AND_GROUPS, f"select={config.select!r} reads no bias"
        )
    if hash_table is not None:
        check_hash_table(hash_table, config)
    check_choices(config, logits.shape[:2], token_ids, hash_table, segment_ids, replay)


def check_choices(
    config: RouterConfig,
    shape: tuple[int, ...],
    token_ids: Any,
    hash_table: Any,
    segment_ids: Any,
    replay: Any,
) -> None:
    """Checks the inputs that name tokens or experts."""
    if replay is not None:
        require_shape("replay", replay, (*shape, config.width))
        require_ids("replay", replay, config.total_experts, start=-1)
    if token_ids is not None:
        require_shape("token_ids", token_ids, shape)
        if hash_table is not None:
            if segment_ids is not None:
                token_ids = zero_padded_ids(token_ids, jnp.asarray(segment_ids))
            require_ids("token_ids", token_ids, len(hash_table))


def check_hash_table(table: Any, config: RouterConfig) -> None:
    require_shape("hash_table", table, (len(table), config.top_k))
    require_ids("hash_table", table, config.total_experts)
    if not isinstance(table, jax.core.Tracer):
        repeats = np.flatnonzero((np.diff(np.sort(table, axis=1), axis=1) == 0).any(1))
        require(not repeats.size, f"hash_table repeats an expert in rows {repeats[:5].tolist()}")
