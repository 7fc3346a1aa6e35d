"""From what `generate` returns to what `token_logprobs` takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from moe_jax.errors import require
from moe_jax.models.generation import Generation


class Rollouts(NamedTuple):
    """A training batch of prompts with their completions, from `join_rollouts`.

    Each is one sequence of [batch, seq], padded on the right as `Generation.selections` is.
    """

    tokens: Int[np.ndarray, "batch seq"]
    segment_ids: Int[np.ndarray, "batch seq"]
    """1 on tokens, and 0 on padding."""
    is_sampled: Bool[np.ndarray, "batch seq-1"]
    """Where `token_logprobs` scores a new token."""
    logprobs: Float[np.ndarray, "batch seq-1"]
    """The sampler's there, and 0 elsewhere."""


def join_rollouts(prompts: Sequence[Sequence[int]], generation: Generation) -> Rollouts:
    """Joins prompts with what `generate` made of them, into a batch for `token_logprobs`.

    Args:
        prompts: `batch` lists of token ids, of any lengths.
        generation: with tokens of shape [batch, new].

    Returns:
        Arrays of shape [batch, seq], where seq is the longest prompt's length plus `new`.
    """
    new, scores, lengths = map(np.asarray, generation[:3])
    require(len(prompts) == len(new), f"{len(prompts)} prompts cannot have {len(new)} generations")
    starts = np.array([len(prompt) for prompt in prompts])[:, None]
    columns = np.arange(starts.max() + new.shape[1])
    is_real = columns < starts + lengths[:, None]
    is_new, was_made = is_real & (columns >= starts), np.arange(new.shape[1]) < lengths[:, None]

    tokens, logprobs = np.zeros(is_real.shape, np.int32), np.zeros(is_real.shape, np.float32)
    tokens[columns < starts] = np.concatenate(prompts)
    tokens[is_new], logprobs[is_new] = new[was_made], scores[was_made]
    return Rollouts(tokens, is_real.astype(np.int32), is_new[:, 1:], logprobs[:, 1:])
