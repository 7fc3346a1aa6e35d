"""The decoder of a run: new, pretrained, or read from the run's folder."""

from typing import Any

import jax
import jax.numpy as jnp
import psutil
from flax import nnx

from moe_jax.errors import require
from moe_jax.hf import load_pretrained
from moe_jax.models.decoder import Decoder
from moe_jax.train.checkpoints import Checkpoints
from moe_jax.train.config import RunConfig
from moe_jax.train.run_folder import RunFolder


def first_model(config: RunConfig, param_dtype: Any = jnp.float32) -> Decoder:
    """The model before any step, in training mode."""
    if config.pretrained is None:
        return jax.jit(lambda: _new_model(config))()
    model = load_pretrained(
        config.pretrained, config=config.model, param_dtype=param_dtype, **_options(config)
    )
    model.train()
    return model


def abstract_model(config: RunConfig) -> Decoder:
    """Shapes in place of arrays."""
    return jax.eval_shape(lambda: _new_model(config))


def trained_model(folder: RunFolder, config: RunConfig) -> Decoder:
    require(folder.checkpoints.exists(), f"{folder.path} has no checkpoint yet")
    checkpoints = Checkpoints(folder.checkpoints, config.model)
    require(checkpoints.latest_step is not None, f"{folder.path} has no checkpoint yet")
    return checkpoints.restore("model", abstract_model(config))


def count_parameters(model: nnx.Module) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))


def require_memory(config: RunConfig, bytes_per_parameter: int) -> None:
    """Refuses a model whose state alone cannot fit, before anything is allocated."""
    parameters, device = count_parameters(abstract_model(config)), jax.devices()[0]
    available = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
    needed = parameters * bytes_per_parameter
    require(
        needed <= available,
        f"the model's {parameters:,} parameters need {needed / 2**30:,.0f} GiB, "
        f"and {device.device_kind} has {available / 2**30:,.0f} GiB",
    )


def _new_model(config: RunConfig) -> Decoder:
    return Decoder(config.model, rngs=nnx.Rngs(config.train.seed), **_options(config))


def _options(config: RunConfig) -> dict[str, Any]:
    train, backend = config.train, jax.default_backend()
    require(
        train.implementation not in {"gpu", "tpu"} - {backend},
        f"train.implementation={train.implementation} cannot run on this {backend}",
    )
    return {"dtype": train.dtype, "remat": train.remat, "implementation": train.implementation}
