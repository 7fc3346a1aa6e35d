"""Other libraries' ways to compute the same results."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from moe_jax.bench.problems import Experts, Problem
from moe_jax.bench.steps import LEARNING_RATE, Step, WholeStep
from moe_jax.errors import require
from moe_jax.hf.fit import fitting_settings

TORCH, TOKAMAX = "torch grouped_mm", "tokamax.ragged_dot"


def installed_peers(problem: Problem | WholeStep) -> list[str]:
    if isinstance(problem, WholeStep):
        return ["transformers"] * all(map(find_spec, ("transformers", "torch")))
    if isinstance(problem, Experts):
        optional = {TOKAMAX: "tokamax", TORCH: "torch"}
        return ["lax.ragged_dot", *(name for name, module in optional.items() if find_spec(module))]
    return ["dense mask"] if problem.operation.endswith("attention") else []


def jax_peer(name: str, problem: Problem) -> Callable[[Any, Any], Array]:
    if name == "dense mask":
        return partial(problem.call, "reference")
    if name == TOKAMAX:
        import tokamax

        return partial(_sorted_experts, tokamax.ragged_dot)
    return partial(_sorted_experts, lax.ragged_dot)


def _sorted_experts(ragged_dot: Callable[..., Array], floats: Any, experts: Array) -> Array:
    x, weights, (gate, up, down) = floats
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=len(gate))
    rows = x[order // experts.shape[1]]
    hidden = jax.nn.silu(ragged_dot(rows, gate, sizes)) * ragged_dot(rows, up, sizes)
    outputs = ragged_dot(hidden, down, sizes).at[jnp.argsort(order)].get(unique_indices=True)
    outputs = outputs.reshape(*experts.shape, -1) * weights[..., None]
    return outputs.sum(1).astype(x.dtype)


def torch_experts(floats: Any, experts: Array) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The forward pass, and both passes. Each waits for its result."""
    import torch

    device = _torch_device()
    leaves = x, weights, gate, up, down = [
        torch.tensor(
            np.asarray(leaf, np.float32),
            dtype=getattr(torch, leaf.dtype.name),
            device=device,
            requires_grad=True,
        )
        for leaf in jax.tree.leaves(floats)
    ]
    choices = torch.tensor(np.asarray(experts), device=device).ravel()

    def run(backward: bool) -> Any:
        with torch.set_grad_enabled(backward):
            order, sizes = choices.argsort(), choices.bincount(minlength=len(gate))
            times = partial(torch.nn.functional.grouped_mm, offs=sizes.cumsum(0).int())
            rows = x[order // weights.shape[1]]
            hidden = torch.nn.functional.silu(times(rows, gate)) * times(rows, up)
            outputs = times(hidden, down)[order.argsort()].reshape(*weights.shape, -1)
            y = (outputs * weights[..., None].to(x.dtype)).sum(1)
        results = y, torch.autograd.grad(y, leaves, y.detach()) if backward else ()
        if device == "cuda":
            torch.cuda.synchronize()
        return results

    return partial(run, False), partial(run, True)


def transformers_step(problem: WholeStep, dtype: str) -> Step:
    """With its own choice of kernels, on as many rows at a time as fit."""
    import torch
    import transformers

    device = _torch_device()
    config = transformers.AutoConfig.for_model(**fitting_settings(problem.model, {}))
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.train()
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    ids, rows = torch.tensor(problem.token_ids(), device=device).long(), problem.rows

    def accumulate() -> Any:
        optimizer.zero_grad()
        total = 0
        for part in ids.split(rows):
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                loss = model(part, labels=part, use_cache=False).loss * len(part) / len(ids)
            loss.backward()
            total += loss.detach()
        return total

    def run() -> float:
        nonlocal rows
        while True:
            try:
                loss = accumulate()
                break
            except torch.OutOfMemoryError:
                if not (rows := rows // 2):
                    raise
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return float(loss)

    return run


def _torch_device() -> str:
    import torch

    backend = jax.default_backend()
    is_usable = backend == "cpu" or (backend == "gpu" and torch.cuda.is_available())
    require(is_usable, "this torch cannot use this device")
    return "cpu" if backend == "cpu" else "cuda"
