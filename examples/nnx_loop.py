"""An MoE layer inside your own NNX model, with your own optax loop."""

import jax
import optax
from flax import nnx

import moe_jax as mj


class Regressor(nnx.Module):
    def __init__(self, rngs):
        router = mj.RouterConfig(8, 2, score="sigmoid", bias_update="sign", z_loss=1e-3)
        self.moe = mj.MoE(16, 32, router, rngs=rngs)
        self.head = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x):
        y, stats = self.moe(x)
        return self.head(x + y)[..., 0], stats


@nnx.jit
def step(model, optimizer, x, target):
    def loss_fn(model):
        prediction, stats = model(x)
        return optax.squared_error(prediction, target).mean() + stats.aux_loss, stats

    (loss, stats), grads = nnx.value_and_grad(loss_fn, has_aux=True)(model)
    optimizer.update(model, grads)
    model.moe.update_bias(stats)
    return loss, stats.overload


model = Regressor(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)
for i in range(200):
    x = jax.random.normal(jax.random.key(i), (8, 32, 16))
    loss, overload = step(model, optimizer, x, x[..., 0] * x[..., 1])
print(f"loss {loss:.3f}, overload {overload:.2f}")
