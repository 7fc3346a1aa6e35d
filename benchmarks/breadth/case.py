"""What a case is: from drawn shapes, the same work for us and for a peer, at any size."""

import dataclasses
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

LARGE = 10
"""The work of a case's large trial, in units of its small one's."""


class Trial(NamedTuple):
    """Each call blocks until it is done, and returns the array on which all must agree."""

    ours: Callable[[], Any]
    others: dict[str, Callable[[], Any]]
    """The peer in each of its settings, or a limit. The fastest counts."""
    work: float
    size: str


class Case(NamedTuple):
    prepare: Callable[["Draw"], Callable[[int], Trial]]
    """Returns the trial for a scale of 1 or `LARGE`."""
    beside: str = "transformers"
    is_limit: bool = False
    is_process: bool = False
    """Then each call is timed once, as it takes seconds."""
    turn: tuple[int, int] = (0, 1)
    """A run has it if the seed leaves this remainder of that period. Such cases compile long."""


@dataclasses.dataclass
class Draw:
    """One case's source of shapes and values. It remembers the shapes, for the table."""

    chance: random.Random
    dtype: str
    folder: Path
    shapes: dict[str, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.values = np.random.default_rng(self.chance.getrandbits(32))
        torch.manual_seed(self.chance.getrandbits(32))

    def size(self, name, least, most, step=1):
        self.shapes[name] = self.chance.randrange(least, most + 1, step)
        return self.shapes[name]

    def normal(self, *shape, std=1.0):
        return (std * torch.randn(shape)).to(getattr(torch, self.dtype))


def as_numpy(array):
    if isinstance(array, torch.Tensor):
        array = array.detach().float()
    return np.asarray(array, np.float32)


def as_jax(tensor):
    return jnp.asarray(as_numpy(tensor), str(tensor.dtype).removeprefix("torch."))


def our_gradients(function, cotangent, *operands, fixed=()):
    """A call of `function(*operands, *fixed)`, forward plus backward."""

    def run(cotangent, operands, fixed):
        y, pull_back = jax.vjp(lambda *operands: function(*operands, *fixed), *operands)
        return y, pull_back(cotangent.astype(y.dtype))

    call = partial(jax.jit(run), as_jax(cotangent), operands, fixed)
    return lambda: jax.block_until_ready(call())[0]


def their_gradients(function, cotangent, *operands, module=None):
    """The same in torch, where the weights of `module` are operands too."""
    operands = [x.detach().requires_grad_() for x in operands]
    weights = [x for x in module.parameters() if x.requires_grad] if module else []

    def call():
        y = function(*operands)
        torch.autograd.grad(y, operands + weights, cotangent.to(y.dtype), allow_unused=True)
        return y.detach()

    return call
