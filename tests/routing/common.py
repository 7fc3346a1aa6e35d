"""Plain NumPy for the routing tests to compare with."""

import jax
import numpy as np

import moe_jax as mj
from tests.helpers import normal

LOGITS = normal(0, 2, 12, 8)
KEY = jax.random.key(0)


def softmax(z):
    e = np.exp(z - z.max(-1, keepdims=True), dtype=np.float64)
    return e / e.sum(-1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z, dtype=np.float64))


def shares(x):
    return x / x.sum(-1, keepdims=True)


def top(keys, k=2):
    return np.argsort(-keys, axis=-1, kind="stable")[..., :k]


def pick(values, experts):
    return np.take_along_axis(values, np.asarray(experts), -1)


def counts(experts, num_experts=8):
    experts = np.asarray(experts)
    return np.bincount(experts[experts >= 0], minlength=num_experts)


def expert_loss(probabilities, experts):
    """Of one pool."""
    num_experts = probabilities.shape[-1]
    load = counts(experts, num_experts) * num_experts / np.size(experts)
    return load @ probabilities.reshape(-1, num_experts).mean(0)


def gradient(config, logits=LOGITS, **inputs):
    """Of the weights under a random cotangent, plus the loss."""

    def objective(logits):
        routing, stats = mj.route(logits, config, **inputs)
        return (routing.dense() * normal(1, *logits.shape)).sum() + stats.aux_loss

    return np.asarray(jax.grad(objective)(logits))
