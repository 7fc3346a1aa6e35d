"""What a layer keeps for its backward pass, beside its input. The rest is computed again."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax

from moe_jax.errors import require
from moe_jax.kernels.tags import Tag

PolicyName = Literal["minimal", "choices", "attention", "exchange", "matmuls"]
Remat = bool | PolicyName | Callable[..., Any]
"""True is "choices", and False keeps everything. A function is a policy for `jax.checkpoint`."""

CHOICES: tuple[Tag, ...] = ("routing", "norms", "selection", "indexer_loss", "combine")
POLICIES: dict[PolicyName, tuple[Tag, ...]] = {
    "minimal": (),
    "choices": CHOICES,
    "attention": (*CHOICES, "attention"),
    "exchange": (*CHOICES, "attention", "dispatch"),
    "matmuls": get_args(Tag),
}
"""Each keeps more than the one before."""


def check_remat(remat: Any) -> None:
    require(
        callable(remat) or remat in (True, False, *POLICIES),
        f"remat must be true, false or one of {', '.join(POLICIES)}; got {remat!r}",
    )


def recomputed(function: Any, remat: Remat, *, prevent_cse: bool = True) -> Any:
    if not remat:
        return function
    policy = remat if callable(remat) else _POLICIES["choices" if remat is True else remat]
    return jax.checkpoint(function, policy=policy, prevent_cse=prevent_cse)


# One object for each, since JAX's caches compare policies by identity.
_POLICIES = {
    name: jax.checkpoint_policies.save_only_these_names(*tags) for name, tags in POLICIES.items()
}
