"""Lowers a run's training step for a mesh that need not exist, and measures it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

from moe_jax.data.corpus import Batch
from moe_jax.plan.program import Collective, collectives, peak_bytes
from moe_jax.sharding import Layout, make_mesh
from moe_jax.sharding.weights import weight_specs
from moe_jax.train.chips import Chip
from moe_jax.train.config import RunConfig
from moe_jax.train.flops import active_parameters, flops_per_token
from moe_jax.train.models import abstract_model, bytes_per_device, count_parameters
from moe_jax.train.optimizer import trainable
from moe_jax.train.step import abstract_state, make_step


class Plan(NamedTuple):
    """Sizes are one device's, in bytes."""

    parameters: int
    active_parameters: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    """An estimate of all else: saved activations, gathered weights and exchange buffers."""
    flops: float
    """Of one optimizer step, over all devices."""
    collectives: list[Collective]

    @property
    def memory(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


def make_plan(config: RunConfig, chip: Chip) -> Plan:
    train, sizes = config.train, config.mesh.sizes
    if chip.platform == "cuda":  # JAX's Hopper kernels ask a real GPU for its size.
        config = dataclasses.replace(config, train=dataclasses.replace(train, implementation="xla"))
    device = AbstractDevice(device_kind=chip.device_kind, num_cores=1, platform=chip.platform)
    auto = (AxisType.Auto,) * len(sizes)
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), auto, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        (model, optimizer), traced = trace_step(config, mesh)
        traced.lower(lowering_platforms=(chip.platform,))
        parts = model, nnx.state(model, trainable(train)), optimizer
        weights, gradients, optimizer = map(bytes_per_device, parts)
    program, _ = dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    # The peak holds one micro-batch's gradients. With several, their sum stands beside it.
    beyond_gradients = peak_bytes(program) - gradients * (train.accumulation == 1)
    return Plan(
        parameters=count_parameters(model),
        active_parameters=active_parameters(model),
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        activations=max(beyond_gradients, 0),
        flops=flops_per_token(model, train.seq_len) * train.batch_size * train.seq_len,
        collectives=collectives(program, sizes),
    )


def compiled_memory(config: RunConfig) -> int:
    """One device's bytes by XLA's CPU compiler. It needs the mesh's devices, simulated."""
    mesh = make_mesh(**config.mesh.sizes)
    with jax.set_mesh(mesh):
        memory: Any = trace_step(config, mesh)[1].lower().compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


def trace_step(config: RunConfig, mesh: Any) -> tuple[Any, jax.stages.Traced]:
    """The abstract state and the trainer's own step, under the current mesh."""
    train = config.train
    state = abstract_state(abstract_model(config), train)

    def placed(x: Any, spec: jax.P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    state = jax.tree.map(placed, state, weight_specs(state, Layout.of(None)))
    ids = jax.ShapeDtypeStruct((train.batch_size, train.seq_len), np.int32)
    rows: Any = placed(ids, Layout.of(None).spec_of_rows(train.batch_size))
    mask: Any = rows.update(dtype=bool)
    return state, make_step(train).trace(state, Batch(rows, rows, mask), np.int32(0))
