"""Multi-token prediction: one more block that sees the next token and predicts the one after."""

from collections.abc import Callable

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.layers.basic import Linear, RMSNorm
from moe_jax.layers.residual import HyperHead
from moe_jax.models.block import Block, LayerStats, Tokens
from moe_jax.models.config import ModelConfig


class Readout(nnx.Module):
    """From the last residual to the head's input."""

    def __init__(self, config: ModelConfig, *, param_dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hyper, eps = config.hyper_connections, config.norm_eps
        self.collapse = HyperHead(config.d_model, hyper, norm_eps=eps, rngs=rngs) if hyper else None
        self.norm = RMSNorm(config.d_model, eps=eps, param_dtype=param_dtype)

    def __call__(self, residual: Array) -> Float[Array, "batch seq d_model"]:
        return self.norm(residual if self.collapse is None else self.collapse(residual))


class MultiTokenPredictor(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        make_block: Callable[..., Block],
        *,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        d_model, eps = config.d_model, config.norm_eps
        self.embedding_norm = RMSNorm(d_model, eps=eps, param_dtype=param_dtype)
        self.residual_norm = RMSNorm(d_model, eps=eps, param_dtype=param_dtype)
        self.from_embedding = Linear(d_model, d_model, param_dtype=param_dtype, rngs=rngs)
        self.from_residual = Linear(d_model, d_model, param_dtype=param_dtype, rngs=rngs)
        self.block = make_block(config.mtp_spec(), rngs=rngs)
        self.readout = Readout(config, param_dtype=param_dtype, rngs=rngs)

    def __call__(
        self,
        residual: Array,
        next_embedding: Float[Array, "batch seq d_model"],
        next_tokens: Tokens,
    ) -> tuple[Float[Array, "batch seq d_model"], LayerStats]:
        news = self.from_embedding(self.embedding_norm(next_embedding))
        x = self.from_residual(self.residual_norm(residual))
        x += news if x.ndim == 3 else news[:, :, None]
        x, stats = self.block(x, next_tokens, self.block.config.num_layers)
        return self.readout(x), stats
