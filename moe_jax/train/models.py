"""The decoder of a run: new, pretrained, or read from the run's folder."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import psutil
from flax import nnx

from moe_jax.errors import require
from moe_jax.hf import load_pretrained
from moe_jax.kernels.quantized import is_quantized
from moe_jax.layers.fp8 import use_fp8
from moe_jax.layers.lora import add_lora
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.upcycle import upcycle
from moe_jax.sharding import Layout, weight_shardings
from moe_jax.sharding.params import weight_specs
from moe_jax.train.config import RunConfig
from moe_jax.train.from_run import with_adapters_merged
from moe_jax.train.optimizer import trainable
from moe_jax.train.run_folder import Checkpoint, RunFolder, find_checkpoint
from moe_jax.train.run_folder.checkpoints import Checkpoints
from moe_jax.train.untrained_tokens import train_rows


def first_model(config: RunConfig, *, frozen: bool = False) -> Decoder:
    """The model before any step, in training mode. A `frozen` one needs no float32 weights."""
    if config.pretrained is None:
        shardings = weight_shardings(abstract_model(config))
        placed: Any = {"out_shardings": shardings, "compiler_options": _for_one_call()}
        build = jax.jit(lambda key: _new_model(config, seed=key), **placed)
        return build(jax.random.key(config.train.seed))  # All seeds share one program.
    stored, options = stored_architecture(config), _options(config, frozen)
    if checkpoint := find_checkpoint(config.pretrained):
        require(
            not all(
                x.train.lora and x.train.lora.quantize for x in (config, checkpoint.run.config())
            ),
            f"quantising {checkpoint} again would round its adapters' update away; "
            f"go on with them by train.init_from={checkpoint}",
        )
        like = jax.eval_shape(lambda: Decoder(stored, rngs=nnx.Rngs(0), **options))
        model = _weights_of(checkpoint, like)
    else:
        options["quantize"] = config.train.lora and config.train.lora.quantize
        options["merge"] = not frozen or config.upcycled  # An adapter is then part of the base.
        model = load_pretrained(config.pretrained, config.revision, config=stored, **options)
    rngs = nnx.Rngs(config.train.seed)
    if config.upcycled and config.model.router:
        model = upcycle(model, config.model.router, rngs=rngs)
    if config.train.lora and not (frozen and nnx.state(model, nnx.LoRAParam)):
        add_lora(model, config.train.lora, rngs=rngs)
    use_fp8(model, config.train.fp8)
    model.train()
    return model


def stored_architecture(config: RunConfig) -> ModelConfig:
    """That of `model.pretrained`, before any upcycling."""
    return dataclasses.replace(config.model, router=None) if config.upcycled else config.model


def abstract_model(config: RunConfig, *, frozen: bool = False, rows: Sequence[int] = ()) -> Decoder:
    """Shapes in place of arrays. `rows` are the tokens whose rows LoRA trains."""
    return jax.eval_shape(lambda: _new_model(config, frozen, rows))


def trained_model(folder: RunFolder, config: RunConfig, step: int | None = None) -> Decoder:
    """After `step`, which by default is the latest that was saved."""
    require(folder.steps_done, f"{folder.path} has no checkpoint yet")
    checkpoints = Checkpoints(folder.checkpoints, config.model)
    like = abstract_model(config, rows=folder.trained_rows())
    if config.train.lora is None:
        return checkpoints.restore("model", like, step)
    graph, adapters, *rest = nnx.split(like, nnx.LoRAParam, ...)
    base = Checkpoints(folder.base, config.model).restore("model", rest[0], 0)
    return nnx.merge(graph, checkpoints.restore("model", adapters, step), base)


def count_parameters(model: nnx.Module, kind: nnx.filterlib.Filter = nnx.Param) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, kind), is_quantized))


def bytes_per_device(tree: Any) -> int:
    """Of a model or any of its states, on the current mesh."""
    layout = Layout.of(None)

    def own(leaf: Any, spec: jax.P) -> int:
        shards = (layout.size(tuple(jax.tree.leaves(names))) for names in spec)
        return leaf.size * leaf.dtype.itemsize // math.prod(shards)

    return sum(jax.tree.leaves(jax.tree.map(own, tree, weight_specs(tree, layout))))


def require_runnable(config: RunConfig, *, training: bool, frozen: bool = False) -> None:
    """Refuses a model that does not fit the devices, before anything is allocated."""
    backend, device = jax.default_backend(), jax.local_devices()[0]
    require(
        config.train.implementation not in {"gpu", "tpu"} - {backend},
        f"train.implementation={config.train.implementation} cannot run on this {backend}",
    )
    model = abstract_model(config, frozen=frozen)
    needed = bytes_per_device(model)
    if training:
        moments = 1 if config.train.optimizer == "muon" else 2
        gradients = bytes_per_device(nnx.state(model, trainable(config.train)))
        needed += (1 + moments) * gradients
    if backend == "cpu":  # Its devices share one memory.
        needed *= config.mesh.devices // jax.process_count()
    available = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
    require(
        needed <= available,
        f"the model's {count_parameters(model):,} parameters need {needed / 2**30:,.0f} GiB, "
        f"and {device.device_kind} has {available / 2**30:,.0f} GiB; see moe-jax plan",
    )


def _for_one_call() -> dict[str, int]:
    """LLVM would spend seconds on threefry's loops, to save milliseconds. The bits are the same."""
    name = "xla_backend_optimization_level"
    is_free = jax.default_backend() == "cpu" and name not in os.environ.get("XLA_FLAGS", "")
    return {name: 1} if is_free else {}


def _weights_of(checkpoint: Checkpoint, like: Decoder) -> Decoder:
    run, step = checkpoint
    if run.config().train.lora is None:
        return Checkpoints(run.checkpoints, like.config).restore("model", like, step)
    return with_adapters_merged(trained_model(run, run.config(), step), like)


def _new_model(
    config: RunConfig, frozen: bool = False, rows: Sequence[int] = (), seed: Any = 0
) -> Decoder:
    rngs = nnx.Rngs(seed)
    model = Decoder(config.model, rngs=rngs, **_options(config, frozen))
    if config.train.lora:
        add_lora(model, config.train.lora, rngs=rngs)
        train_rows(model, rows)
    use_fp8(model, config.train.fp8)
    return model


def _options(config: RunConfig, frozen: bool) -> dict[str, Any]:
    train = config.train
    return {
        "dtype": train.dtype,
        "param_dtype": train.dtype if config.pretrained and (frozen or train.lora) else "float32",
        "axes": config.mesh.axes,
        "remat": train.remat,
        "implementation": train.implementation,
    }
