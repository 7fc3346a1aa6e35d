"""The trainer's whole step on one device, and transformers' on the same model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_jax.data.packing.corpus import Batch
from moe_jax.layers.attention.compressed import CompressedAttentionConfig
from moe_jax.layers.attention.gqa import AttentionConfig
from moe_jax.layers.attention.indexer import IndexerConfig
from moe_jax.layers.residual import HyperConfig
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.routing import RouterConfig
from moe_jax.train.config import TrainConfig
from moe_jax.train.flops import flops_per_token
from moe_jax.train.step import initial_state, make_step

LEARNING_RATE = 1e-4
Step = Callable[[], Any]
"""Takes one optimizer step on the same batch, and gives its loss."""


@dataclasses.dataclass(frozen=True)
class WholeStep:
    """Forward, backward and AdamW, with float32 weights and each layer recomputed."""

    model: ModelConfig
    rows: int
    seq_len: int

    @property
    def tokens(self) -> int:
        return self.rows * self.seq_len

    @property
    def flops(self) -> float:
        shapes = jax.eval_shape(lambda: Decoder(self.model, rngs=nnx.Rngs(0)))
        return self.tokens * flops_per_token(shapes, self.seq_len)

    def token_ids(self) -> np.ndarray:
        shape = self.rows, self.seq_len
        return np.random.default_rng(0).integers(self.model.vocab_size, size=shape, dtype=np.int32)


def qwen3(*, shrink: int = 1) -> ModelConfig:
    """Four of Qwen3-30B-A3B's layers. A smaller vocabulary keeps the head from outweighing them."""
    return ModelConfig(
        vocab_size=32768 // shrink**2,
        d_model=2048 // shrink,
        num_layers=4,
        attention=AttentionConfig(
            num_heads=32 // shrink, num_kv_heads=max(4 // shrink, 1), head_dim=128, qk_norm=True
        ),
        router=RouterConfig(128 // shrink, 8, expert_loss=0.001),
        d_expert=768 // shrink,
    )


def v4(*, shrink: int = 1) -> ModelConfig:
    """A sparse and a heavily compressed layer of V4-Flash, with 32 of its 256 experts."""
    return ModelConfig(
        vocab_size=32768 // shrink**2,
        d_model=4096 // shrink,
        num_layers=2,
        attention=CompressedAttentionConfig(
            kind="sparse",
            num_heads=64 // shrink,
            head_dim=max(512 // shrink, 128),
            rope_dim=64,
            query_rank=1024 // shrink,
            output_groups=max(8 // shrink, 1),
            output_rank=1024 // shrink,
            window=128,
            indexer=IndexerConfig(num_heads=64 // shrink, head_dim=128, top_k=512 // shrink),
        ),
        attention_cycle=("sparse", "heavy"),
        router=RouterConfig.preset("deepseek_v4", num_experts=max(32 // shrink, 8), scale=1.5),
        d_expert=2048 // shrink,
        shared_experts=1,
        swiglu_limit=10,
        hyper_connections=HyperConfig(streams=4),
    )


def our_step(problem: WholeStep, dtype: Any) -> Step:
    config = TrainConfig(
        steps=1000,
        batch_size=problem.rows,
        seq_len=problem.seq_len,
        learning_rate=LEARNING_RATE,
        warmup=0,
        dtype=dtype,
    )
    options: dict[str, Any] = {"dtype": dtype, "param_dtype": "float32", "remat": config.remat}
    build = jax.jit(lambda: Decoder(problem.model, rngs=nnx.Rngs(0), **options))
    state, step, ids = initial_state(build(), config), make_step(config), problem.token_ids()
    batch = jax.device_put(Batch(ids, np.ones_like(ids), np.ones_like(ids, bool)))

    def run() -> Any:
        nonlocal state
        state, metrics = step(state, batch, np.int32(0))
        return metrics["loss"]

    return run
