"""The decoder of a run: new, pretrained, or read from the run's folder."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from flax import nnx

from moe_jax.errors import require
from moe_jax.hf import load_pretrained
from moe_jax.models.decoder import Decoder
from moe_jax.sharding import Layout, weight_shardings
from moe_jax.sharding.weights import weight_specs
from moe_jax.train.checkpoints import Checkpoints, latest_step
from moe_jax.train.config import RunConfig
from moe_jax.train.run_folder import RunFolder


def first_model(config: RunConfig, param_dtype: Any = jnp.float32) -> Decoder:
    """The model before any step, in training mode."""
    if config.pretrained is None:
        shardings = weight_shardings(abstract_model(config))
        return jax.jit(lambda: _new_model(config), out_shardings=shardings)()
    model = load_pretrained(
        config.pretrained, config=config.model, param_dtype=param_dtype, **_options(config)
    )
    model.train()
    return model


def abstract_model(config: RunConfig) -> Decoder:
    """Shapes in place of arrays."""
    return jax.eval_shape(lambda: _new_model(config))


def trained_model(folder: RunFolder, config: RunConfig) -> Decoder:
    require(latest_step(folder.checkpoints), f"{folder.path} has no checkpoint yet")
    return Checkpoints(folder.checkpoints, config.model).restore("model", abstract_model(config))


def count_parameters(model: nnx.Module) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))


def parameters_per_device(model: nnx.Module) -> int:
    """On the current mesh."""
    layout, params = Layout.of(None), nnx.state(model, nnx.Param)

    def own(leaf: Any, spec: jax.P) -> int:
        shards = (
            layout.size((names,) if isinstance(names, str) else names or ()) for names in spec
        )
        return leaf.size // math.prod(shards)

    return sum(jax.tree.leaves(jax.tree.map(own, params, weight_specs(params, layout))))


def require_runnable(config: RunConfig, bytes_per_parameter: int) -> None:
    """Refuses a model that does not fit the devices, before anything is allocated."""
    backend, device = jax.default_backend(), jax.local_devices()[0]
    require(
        config.train.implementation not in {"gpu", "tpu"} - {backend},
        f"train.implementation={config.train.implementation} cannot run on this {backend}",
    )
    model = abstract_model(config)
    needed = parameters_per_device(model) * bytes_per_parameter
    if backend == "cpu":  # Its devices share one memory.
        needed *= config.mesh.devices // jax.process_count()
    available = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
    require(
        needed <= available,
        f"the model's {count_parameters(model):,} parameters need {needed / 2**30:,.0f} GiB, "
        f"and {device.device_kind} has {available / 2**30:,.0f} GiB; see moe-jax plan",
    )


def _new_model(config: RunConfig) -> Decoder:
    return Decoder(config.model, rngs=nnx.Rngs(config.train.seed), **_options(config))


def _options(config: RunConfig) -> dict[str, Any]:
    train = config.train
    options = {"dtype": train.dtype, "remat": train.remat, "implementation": train.implementation}
    return options | {"axes": config.mesh.axes}
