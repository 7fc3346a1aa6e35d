"""Finds the fastest meshes that fit some devices.

There are hundreds, and a trace takes seconds. So a rough sum over the weights' shardings puts them
in order, and they are traced in that order until enough fit. All that is reported is traced.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from moe_jax.errors import InputError, require
from moe_jax.plan.figures import Plan, make_plan, on_absent_chips
from moe_jax.plan.timing import tokens_per_device
from moe_jax.plan.traffic import Fabric, count_slices
from moe_jax.sharding import Layout
from moe_jax.sharding.weights import weight_specs
from moe_jax.train.chips import Chip, memory_limit
from moe_jax.train.config import MeshConfig, RunConfig
from moe_jax.train.flops import flops_per_token, trained_layers
from moe_jax.train.models import abstract_model, bytes_per_device
from moe_jax.train.optimizer import trainable
from moe_jax.train.step import abstract_state

SPARE = 2
"""More are traced than were asked for, since the rough order errs by some percent."""
ROUGH_MFU, TENSOR_OVERHEAD = 0.3, 0.07
"""Each doubling of `tensor` repeats the sorting and copying of the tokens."""
SHORTEST_PIECE = 64
"""Of a row, on one device."""


class Ranking(NamedTuple):
    plans: list[Plan]
    """Those that fit, the fastest first."""
    too_large: list[Plan]
    """The others that were traced, the smallest first."""
    meshes: int
    """How many divide the model."""
    traced: int
    least_state: int
    """On any of them: one device's bytes of weights, gradients and optimizer state."""


class _Guess(NamedTuple):
    config: RunConfig
    state: int
    buffers: float
    """Only those that depend on the mesh."""
    seconds: float


def rank_meshes(
    config: RunConfig,
    chip: Chip,
    devices: int,
    slices: int | None = None,
    *,
    top: int = 3,
    on_trace: Callable[[MeshConfig], Any] = lambda _: None,
) -> Ranking:
    """The axes that `config` sets above 1 stay as they are."""
    slices, limit = count_slices(chip, devices, slices), memory_limit(chip)
    guesses = sorted(_guesses(config, chip, devices, slices), key=lambda guess: guess.seconds)
    require(
        guesses,
        f"no mesh of {devices} devices has the mesh.* sizes that are set, and divides the model",
    )
    plans: list[Plan] = []
    unexplained: list[float] = []  # Activations per token, beyond what the guess holds.

    def expected_memory(guess: _Guess) -> float:
        per_token = 0.8 * max(min(unexplained, default=0), 0)
        return guess.state + guess.buffers + per_token * tokens_per_device(guess.config)

    def trace(guess: _Guess) -> None:
        on_trace(guess.config.mesh)
        plans.append(plan := make_plan(guess.config, chip, slices, lower=False))
        unexplained.append((plan.activations - guess.buffers) / tokens_per_device(guess.config))

    left, wanted = list(guesses), top + SPARE
    while left and sum(plan.fits for plan in plans) < wanted and len(plans) < 2 * wanted:
        if not (likely := [guess for guess in left if expected_memory(guess) <= limit]):
            break
        left.remove(likely[0])
        trace(likely[0])
    if left and not any(plan.fits for plan in plans):
        trace(min(left, key=expected_memory))
    return Ranking(
        sorted((plan for plan in plans if plan.fits), key=lambda plan: plan.seconds)[:top],
        sorted((plan for plan in plans if not plan.fits), key=lambda plan: plan.memory),
        len(guesses),
        len(plans),
        min(guess.state for guess in guesses),
    )


def _meshes(given: MeshConfig, devices: int, seq_len: int) -> Iterator[MeshConfig]:
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    choices = ([size] if size > 1 else divisors for size in given.sizes.values())
    for sizes in itertools.product(*choices):
        if math.prod(sizes) == devices:
            axes: Any = dict(zip(given.sizes, sizes, strict=True))
            mesh = dataclasses.replace(given, **axes)
            if mesh.context == given.context:
                yield mesh
            elif seq_len >= 2 * SHORTEST_PIECE * mesh.context:
                yield dataclasses.replace(mesh, zigzag=True)


def _guesses(config: RunConfig, chip: Chip, devices: int, slices: int) -> Iterator[_Guess]:
    model, train = config.model, config.train
    state = abstract_state(abstract_model(config), train)
    trained = nnx.state(state.model, trainable(train))
    flops, layers = flops_per_token(state.model, train.seq_len), trained_layers(model)
    for mesh in _meshes(config.mesh, devices, train.seq_len):
        with contextlib.suppress(InputError), on_absent_chips(chip, mesh.sizes):
            own, fabric = dataclasses.replace(config, mesh=mesh), Fabric(chip, mesh.sizes, slices)
            held = bytes_per_device((state, trained))
            gathered, seconds = _weights_traffic(own, fabric, state.model, trained)
            rate = ROUGH_MFU * chip.flops / (1 + TENSOR_OVERHEAD * math.log2(mesh.tensor))
            seconds += tokens_per_device(own) * flops / rate
            yield _Guess(
                own, held, 2 * gathered / len(layers), seconds + _tokens_traffic(own, fabric)
            )


def _weights_traffic(
    config: RunConfig, fabric: Fabric, model: Any, trained: Any
) -> tuple[float, float]:
    """The bytes of all layers as a device computes with them, and the seconds to gather and sum."""
    width, gathered, seconds = np.dtype(config.train.dtype).itemsize, 0.0, 0.0
    for tree in (model, trained):
        specs = jax.tree.leaves(weight_specs(tree, Layout.of(None)))
        for (path, leaf), spec in zip(jax.tree.leaves_with_path(tree), specs, strict=True):
            stored = set(jax.tree.leaves(list(spec)))
            own = leaf.size / math.prod(fabric.sizes[name] for name in stored)
            is_expert = "experts" in jax.tree_util.keystr(path)
            over = stored - {"tensor"} - ({"expert"} if is_expert else set())
            if tree is model:  # For the forward pass, and again for the backward.
                gathered += width * own * math.prod(fabric.sizes[name] for name in over)
                seconds += 2 * fabric.collective("all-gather", over, width * own).seconds
            else:
                whole = 4 * own * math.prod(fabric.sizes[name] for name in over)
                seconds += fabric.collective("reduce-scatter", over, whole).seconds
                seconds += fabric.collective(
                    "all-reduce", set(fabric.sizes) - stored, 4 * own
                ).seconds
    return gathered, seconds * config.train.accumulation


def _tokens_traffic(config: RunConfig, fabric: Fabric) -> float:
    """Seconds. A sublayer's tokens leave and return in each pass, and leave again to recompute."""
    model, mesh, layers = config.model, config.mesh, trained_layers(config.model)
    tokens = tokens_per_device(config) * model.d_model * np.dtype(config.train.dtype).itemsize

    def exchange(kind: str, axes: list[str], own: float, times: float) -> float:
        calls = round(times * config.train.accumulation)
        return fabric.collective(kind, axes, own * times, calls).seconds

    seconds = exchange("all-gather", ["tensor"], tokens, 10 * len(layers))
    # Keys and values, as a quarter of the model's width.
    seconds += exchange("all-gather", ["context"], tokens * mesh.tensor / 4, 3 * len(layers))
    if router := model.router:
        times = 4 * sum(bool(layer.router) for layer in layers)
        if mesh.expert <= 2 * router.top_k:
            return seconds + exchange("all-gather", ["expert"], tokens * mesh.tensor, times)
        seconds += exchange("all-to-all", ["expert"], tokens * router.top_k, times)
        seconds += exchange("all-gather", ["tensor"], tokens * router.top_k, times)
    return seconds
