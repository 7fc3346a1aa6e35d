"""A new kind of attention in a Decoder: one head of keys, and a learned gate on the output.

It trains on packed documents, on any mesh, and decodes with a KV cache.
"""

import dataclasses

import jax
from flax import nnx

import moe_jax as mj


@dataclasses.dataclass(frozen=True)
class GatedConfig(mj.LayerConfig):
    num_heads: int
    head_dim: int

    def build(self, d_model, **options):
        return GatedAttention(d_model, self, **options)


class GatedAttention(mj.Layer):
    def create_weights(self, init):
        heads = self.config.num_heads, self.config.head_dim
        self.query = nnx.LinearGeneral(self.d_model, heads, rngs=init.rngs)
        self.gate = nnx.LinearGeneral(self.d_model, heads, rngs=init.rngs)
        self.kv = nnx.LinearGeneral(self.d_model, (1, heads[1]), rngs=init.rngs)
        self.output = nnx.LinearGeneral(heads, self.d_model, axis=(-2, -1), rngs=init.rngs)

    def forward(self, x, ctx, cache):
        position, width = ctx.documents.position, self.config.head_dim
        queries = mj.Rope().rotate_halves(self.query(x), position, width)
        keys = mj.Rope().rotate_halves(self.kv(x), position, width)
        (keys,), span, cache = mj.keys_so_far(ctx, cache, keys)
        heads = mj.dense_attention(queries, keys, keys, span)
        return self.output(heads * jax.nn.sigmoid(self.gate(x))), None, cache

    def init_cache(self, batch, capacity, dtype):
        return mj.KVCache.empty(batch, capacity, dtype, (1, self.config.head_dim))


config = mj.ModelConfig(
    vocab_size=256,
    d_model=16,
    num_layers=2,
    attention=GatedConfig(num_heads=2, head_dim=8),
    router=mj.RouterConfig(4, 2),
    d_expert=16,
)
model = mj.Decoder(config, rngs=nnx.Rngs(0))
prompt = list(b"to be or not")
new = mj.generate(model, [prompt], max_new_tokens=4)
logprobs = mj.token_logprobs(model, [prompt + new.tokens[0].tolist()])
print(f"decoding is within {abs(new.logprobs - logprobs[:, -4:]).max():.0e} of a full pass")
