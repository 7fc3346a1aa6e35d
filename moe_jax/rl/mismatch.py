"""How far a trainer's probabilities and choices are from the sampler's."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from moe_jax.errors import require, require_shape
from moe_jax.models.replay import Selections, as_selections


class Mismatch(NamedTuple):
    """The gap between a sampler and a trainer, from `measure_mismatch`. Print it for a summary."""

    tokens: int
    """How many were compared."""
    unequal: int
    """Tokens whose log-probabilities differ at all."""
    kl: float
    """Of the sampler from the trainer, per token: the mean of `ratio - 1 - log(ratio)`."""
    largest_ratio: float
    """Of the larger probability to the smaller."""
    flipped_experts: Float[np.ndarray, " moe_layers"] | None
    """The share of the sampler's choices that the trainer did not make, in any order."""
    flipped_entries: Float[np.ndarray, " sparse_layers"] | None
    """The same, of the keys that sparse attention selected."""

    def __str__(self) -> str:
        lines = [
            f"{self.unequal} of {self.tokens} tokens differ: "
            f"KL {self.kl:.3g}, largest ratio {self.largest_ratio:.7g}"
        ]
        for name, shares in zip(Selections._fields, self[-2:], strict=True):
            if shares is not None:
                lines.append(f"flipped {name} by layer: {' '.join(f'{x:.2%}' for x in shares)}")
        return "\n".join(lines)


def measure_mismatch(
    sampled: Float[ArrayLike, "batch seq"],
    trained: Float[ArrayLike, "batch seq"],
    sampled_selections: Selections | ArrayLike | None = None,
    trained_selections: Selections | ArrayLike | None = None,
    *,
    mask: Bool[ArrayLike, "batch seq"] | None = None,
) -> Mismatch:
    """Measures how far a trainer is off-policy from its sampler, before any update.

    Args:
        sampled: [batch, seq] log-probabilities from the sampler, such as `Rollouts.logprobs`.
        trained: [batch, seq] the trainer's for the same tokens, from `token_logprobs`.
        sampled_selections: the sampler's choices; a bare [batch, seq, layers, top_k] is experts.
        trained_selections: the trainer's. They are compared wherever both made some.
        mask: [batch, seq] true at the tokens to compare. None is all.
    """
    before, after = np.asarray(sampled, np.float64), np.asarray(trained, np.float64)
    counted = np.ones(before.shape, bool) if mask is None else np.asarray(mask, bool)
    require_shape("trained", after, before.shape)
    require_shape("mask", counted, before.shape)
    require(counted.any(), "there is no token to compare")
    require(
        (sampled_selections is None) == (trained_selections is None),
        "pass both selections, or neither",
    )
    logs = after[counted] - before[counted]
    return Mismatch(
        logs.size,
        int(np.count_nonzero(logs)),
        float(np.mean(np.expm1(logs) - logs)),
        float(np.exp(np.abs(logs).max())),
        *map(_flipped, as_selections(sampled_selections), as_selections(trained_selections)),
    )


def _flipped(sampled: ArrayLike | None, trained: ArrayLike | None) -> np.ndarray | None:
    if sampled is None or trained is None:
        return None
    first, second = np.asarray(sampled, np.int32), np.asarray(trained, np.int32)
    require(first.ndim == 4, f"choices must be [batch, seq, layers, k], got {first.shape}")
    require_shape("the trainer's selections", second, first.shape)
    made = (first >= 0).sum(-1) * (second >= 0).any(-1)
    together = np.sort(np.concatenate([first, second], axis=-1))
    shared = ((together[..., 1:] == together[..., :-1]) & (together[..., 1:] >= 0)).sum(-1)
    return (made - shared).sum((0, 1)) / np.maximum(made.sum((0, 1)), 1)
