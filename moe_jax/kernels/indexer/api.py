"""The public functions."""

from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require_choice
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.choice import run_chosen
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, Kernel, check_implementation
from moe_jax.kernels.indexer import reference, xla, xla_loss
from moe_jax.kernels.indexer.inputs import IndexInputs, Target, Teacher
from moe_jax.kernels.support import as_support
from moe_jax.kernels.tags import tag
from moe_jax.manual_axes import vary_together


@standard_promotion()
@partial(jax.jit, static_argnames=("top_k", "implementation"))
@jax.named_scope("indexer")
def select_entries(
    index: IndexInputs,
    visible: Span,
    *,
    top_k: int,
    implementation: Implementation | Kernel | None = None,
) -> Int[Array, "batch seq k"]:
    """Each query's `min(top_k, entries)` best visible entries, best first, then -1.

    Ties go to the lower index, so that a prefix never depends on what follows it.
    """
    if not (count := min(top_k, index.keys.shape[1])):
        return jnp.zeros((*visible.first.shape, 0), jnp.int32)
    index, visible = vary_together((lax.stop_gradient(index), visible))
    if is_batch_invariant():  # All `top_k`, so that attention's shapes do not follow the length.
        return xla.select_invariantly(index, visible, top_k)
    if implementation == "reference":
        return reference.select(index, visible, count)

    def select(kernel: Any, index: IndexInputs, visible: Span) -> Array:
        if kernel:
            kernel.require_dtype(index.queries.dtype)
        return xla.select(index, visible, count, kernel)

    return tag(run_chosen("indexer", implementation, select, index, visible), "selection")


@standard_promotion()
@partial(jax.jit, static_argnames=("target", "scale", "implementation"))
@jax.named_scope("indexer_loss")
def indexer_loss(
    index: IndexInputs,
    teacher: Teacher,
    selected: Int[Array, "batch seq k"],
    visible: Span,
    *,
    target: Target,
    scale: float,
    implementation: Implementation | None = None,
) -> Float[Array, ""]:
    """KL(attention summed over heads || softmax of the index scores), summed over queries.

    Only `index` gets a gradient. The target decides the entries and each head's normaliser:
    "selected" uses the selected entries alone, "joint" counts the window and the sink in
    the normaliser too, and "dense" is "joint" over all visible entries.

    The loss has no Pallas kernel: "gpu" and "tpu" compute it as "xla" does.
    """
    check_implementation(implementation)
    require_choice("target", target, get_args(Target))
    if not selected.size:
        return jnp.zeros((), jnp.float32)
    teacher = lax.stop_gradient(teacher)
    if target == "selected":
        teacher = teacher._replace(local_log_mass=jnp.full_like(teacher.local_log_mass, -jnp.inf))
    support = as_support(visible if target == "dense" else selected, index.keys.shape[1])
    loss = reference.loss if implementation == "reference" else xla_loss.loss
    return loss(*vary_together((index, teacher, support)), scale)


@standard_promotion()
@partial(jax.jit, static_argnames="scale")
def captured_mass(
    teacher: Teacher, selected: Int[Array, "batch seq k"], visible: Span, *, scale: float
) -> Float[Array, "batch seq"]:
    """The share of the "dense" target's mass that lies on the selected entries."""
    if not selected.size:
        return jnp.ones(visible.first.shape, jnp.float32)
    teacher, selected, visible = vary_together((lax.stop_gradient(teacher), selected, visible))
    num_entries = teacher.entries.shape[1]
    on_selected, on_all = (
        xla_loss.entry_log_mass(teacher, as_support(entries, num_entries), scale)
        for entries in (selected, visible)
    )
    total = jnp.logaddexp(on_all, teacher.local_log_mass)
    selected_mass, all_mass = (jax.nn.logsumexp(x - total, axis=-1) for x in (on_selected, on_all))
    return jnp.exp(selected_mass - all_mass)
