"""Multi-token prediction (MTP): one more block sees the next token and predicts the one after."""

from functools import partial
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from moe_jax.invariance import stage
from moe_jax.layers.layer import Init
from moe_jax.layers.linear import Linear, RMSNorm
from moe_jax.layers.norms import NORMS
from moe_jax.layers.residual import HyperHead, MeanHead
from moe_jax.models.block import LayerStats
from moe_jax.models.blocks import make_block
from moe_jax.models.blocks.single_pass import CarriedHead
from moe_jax.models.config import ModelConfig
from moe_jax.sharding import Context, Layout, gather_weights


class Readout(nnx.Module):
    """From the last residual to the head's input."""

    def __init__(self, config: ModelConfig, init: Init) -> None:
        collapse: Any = None
        if config.block == "single_pass":
            collapse = CarriedHead()
        elif hyper := config.hyper_connections:
            is_mean = hyper.head == "mean"
            collapse = MeanHead() if is_mean else HyperHead(config.d_model, hyper, **init._asdict())
        self.collapse = collapse
        self.norm = NORMS[config.norm](config.d_model, init)

    def __call__(self, residual: Array, layout: Layout) -> Float[Array, "batch seq d_model"]:
        norm, collapse = gather_weights((self.norm, self.collapse), layout)
        read = norm if collapse is None else partial(collapse, norm=norm)
        return stage(read, residual, invariant=layout.invariant)


class MultiTokenPredictor(nnx.Module):
    def __init__(self, config: ModelConfig, init: Init, implementation: Any) -> None:
        d_model = config.d_model
        self.embedding_norm, self.residual_norm = RMSNorm(d_model, init), RMSNorm(d_model, init)
        self.from_embedding = Linear(d_model, d_model, init)
        self.from_residual = Linear(d_model, d_model, init)
        self.block = make_block(config, config.mtp_spec(), init, implementation)
        self.readout = Readout(config, init)

    def __call__(
        self, residual: Array, next_embedding: Float[Array, "batch seq d_model"], ctx: Context
    ) -> tuple[Float[Array, "batch seq d_model"], LayerStats]:
        layout, projections = ctx.layout, (self.from_embedding, self.from_residual)
        from_embedding, from_residual = gather_weights(projections, layout, residual.dtype)
        news = from_embedding(self.embedding_norm(next_embedding))
        x = from_residual(self.residual_norm(residual))
        x += news if x.ndim == 3 else news[:, :, None]
        x, stats, _ = self.block(x, ctx, None, self.block.config.num_layers)
        return self.readout(x, layout), stats
