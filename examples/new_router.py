"""A router of your own: top-p routing, in which a token takes only the experts that it needs.

Huang et al. 2024, arXiv:2403.07652. The function is all that is new: padding, meshes, losses and
replay work as for any router.
"""

import jax
import jax.numpy as jnp
from flax import nnx

import moe_jax as mj

THRESHOLD = 0.5


@mj.Selector
def top_p(candidates: mj.Candidates) -> jax.Array:
    """Experts, best first, until their scores add up to the threshold; at most `top_k`."""
    _, experts = jax.lax.top_k(candidates.keys, candidates.config.top_k)  # [batch, seq, top_k]
    scores = jnp.take_along_axis(candidates.scores, experts, axis=-1)
    before = scores.cumsum(-1) - scores
    return jnp.where(before < THRESHOLD, experts, -1)  # -1 is no expert.


router = mj.RouterConfig(num_experts=8, top_k=4, select=top_p, normalize=False, expert_loss=0.01)
moe = mj.MoE(32, 64, router, rngs=nnx.Rngs(0))
x = jax.random.normal(jax.random.key(0), (4, 16, 32))


@nnx.jit
@nnx.grad(has_aux=True)
def gradients(moe: mj.MoE, x: jax.Array):
    y, stats = moe(x)
    return jnp.mean((y - x) ** 2) + stats.aux_loss, stats


grads, stats = gradients(moe, x)
print(f"{stats.counts.sum() / (4 * 16):.2f} experts per token, of at most {router.top_k}")
