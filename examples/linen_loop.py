"""An MoE layer inside your own Linen model. Its bias is the collection "ExpertBias"."""

import jax
import optax
from flax import linen, nnx

import moe_jax as mj


class Regressor(linen.Module):
    @linen.compact
    def __call__(self, x):
        router = mj.RouterConfig(8, 2, score="sigmoid", bias_update="sign", z_loss=1e-3)
        y, stats = nnx.bridge.to_linen(mj.MoE, 16, 32, router)(x)
        return linen.Dense(1)(x + y)[..., 0], stats


@jax.jit
def step(params, bias, state, x, target):
    def loss_fn(params):
        prediction, stats = model.apply({"params": params, "ExpertBias": bias}, x)
        return optax.squared_error(prediction, target).mean() + stats.aux_loss, stats

    (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
    updates, state = optimizer.update(grads, state, params)
    bias = jax.tree.map(lambda old: mj.next_expert_bias(old, stats), bias)
    return optax.apply_updates(params, updates), bias, state, loss


model, optimizer = Regressor(), optax.adamw(1e-2)
variables = model.init(jax.random.key(0), jax.numpy.zeros((1, 1, 16)))
params, bias = variables["params"], variables["ExpertBias"]
state = optimizer.init(params)
for i in range(200):
    x = jax.random.normal(jax.random.key(i), (8, 32, 16))
    params, bias, state, loss = step(params, bias, state, x, x[..., 0] * x[..., 1])
print(f"loss {loss:.3f}")
