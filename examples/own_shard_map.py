"""An MoE layer inside your own shard_map, with experts split over devices."""

import jax
from flax import nnx

import moe_jax as mj

if __name__ == "__main__":
    mj.simulate_devices(8)

router = mj.RouterConfig(num_experts=8, top_k=2, expert_loss=0.1)
axes = mj.Axes(batch="dp", expert="ep")
moe = mj.MoE(16, 32, router, shared_experts=1, axes=axes, rngs=nnx.Rngs(0))
x = jax.random.normal(jax.random.key(0), (8, 12, 16))


def loss(moe, x, axis_names=()):
    y, stats = moe(x)  # The stats are already those of the whole batch.
    return jax.lax.pmean((y**2).mean(), axis_names) + stats.aux_loss


on_one_device = jax.grad(loss)(moe, x)

with jax.set_mesh(jax.make_mesh((2, 4), ("dp", "ep"))):
    weights, batch = nnx.get_partition_spec(moe), jax.P(("dp", "ep"))

    @jax.jit
    @jax.shard_map(in_specs=(weights, batch), out_specs=weights)
    def gradients(moe, x):
        assert len(moe.experts.up[...]) == 2  # A device holds a quarter of the experts.
        return jax.grad(loss)(moe, x, ("dp", "ep"))

    on_the_mesh = gradients(jax.device_put(moe, mj.weight_shardings(moe)), jax.device_put(x, batch))

pairs = zip(*map(jax.tree.leaves, jax.device_get((on_the_mesh, on_one_device))), strict=True)
print(f"the gradients are within {max(abs(a - b).max() for a, b in pairs):.0e} of one device's")
