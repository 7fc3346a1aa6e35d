"""What a router does, as frozen values that are checked when made; and checks of its inputs."""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_type_hints

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._compat import standard_promotion
from moe_jax.documents import zero_padded_ids
from moe_jax.errors import (
    InputError,
    require,
    require_choice,
    require_ids,
    require_integers,
    require_numbers,
    require_shape,
)
from moe_jax.routing.candidates import Groups, Selector
from moe_jax.routing.capacity import Capacity
from moe_jax.routing.compat.megatron import megatron_fields
from moe_jax.routing.compat.paddle import paddle_fields
from moe_jax.routing.presets import PRESETS
from moe_jax.routing.scores import SCORES, Score
from moe_jax.routing.selectors import SELECTORS


@dataclasses.dataclass(frozen=True)
class RouterConfig:
    """How tokens are sent to experts. By default: softmax, top-k, normalised, dropless, no loss.

    `score` and `select` take a built-in name, a function, or "module:function".
    `select` also takes a `Selector`.
    """

    num_experts: int
    top_k: int
    _: dataclasses.KW_ONLY
    zero_experts: int = 0
    """Extra experts, after the real ones, that return their input."""

    gate_dtype: Literal["input", "float32", "float64", "float8"] = "float32"
    jitter: float = 0.0
    score: str | Callable[..., Any] = "softmax"

    select: str | Callable[..., Any] = "top_k"
    select_by: Literal["score", "logit"] = "score"
    """The key of a top-k without a bias."""
    groups: Groups | None = None

    normalize: bool = True
    capacity: Capacity | None = None
    normalize_after_drop: bool = False
    scale: float = 1.0
    straight_through: bool = True
    """With `top_k=1` a normalised weight is always 1. This gives it its score's gradient."""

    expert_loss: float = 0.0
    device_loss: float = 0.0
    comm_loss: float = 0.0
    z_loss: float = 0.0
    orthogonal_loss: float = 0.0
    loss_scope: Literal["batch", "micro_batch", "sequence", "all_layers"] = "batch"
    count_first_choice_only: bool = False

    bias_update: Literal["sign", "quantile", "micro_batch_quantile", None] = None
    """Loss-free balancing: the rule that moves the expert bias. With None, a layer has no bias."""
    bias_rate: float = 1e-3
    bias_bins: int = 1000
    bias_ema: float = 0.0

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "RouterConfig":
        """A published router, such as "deepseek_v3", with `changes` applied."""
        require_choice("preset", name, PRESETS)
        return cls(**PRESETS[name] | changes)

    @classmethod
    def from_megatron(cls, flags: Mapping[str, Any]) -> "RouterConfig":
        """The router that these Megatron or MindSpeed-LLM flags describe."""
        return cls(**megatron_fields(flags))

    @classmethod
    def from_paddle(cls, flags: Mapping[str, Any]) -> "RouterConfig":
        """The router that these PaddleNLP gate options describe."""
        return cls(**paddle_fields(flags))

    @property
    def scorer(self) -> Score:
        """The record that `score` stands for."""
        found = _resolve("score", self.score, SCORES)
        return found if isinstance(found, Score) else Score(found)

    @property
    def selector(self) -> Selector:
        """The record that `select` stands for. A bare function may read keys and draw noise."""
        found = _resolve("select", self.select, SELECTORS)
        return found if isinstance(found, Selector) else Selector(found, draws_noise=True)

    @property
    def total_experts(self) -> int:
        """The width of the logits."""
        return self.num_experts + self.zero_experts

    @property
    def width(self) -> int:
        """The most experts that a token can have: `top_k`, except under expert choice."""
        return self.selector.width(self) if self.selector.width else self.top_k

    @property
    def reads_token_ids(self) -> bool:
        """Whether the choice follows from `token_ids`, through a hash table."""
        return self.selector.reads == "token_ids"

    @property
    def has_signed_scores(self) -> bool:
        """Whether a score can be negative."""
        return self.scorer.signed

    @property
    def draws_noise(self) -> bool:
        """Whether training may need a key."""
        drops_at_random = self.capacity and self.capacity.priority == "random"
        return bool(self.jitter or self.selector.draws_noise or drops_at_random)

    @property
    def has_balance_loss(self) -> bool:
        """Whether any load-balancing loss has a coefficient."""
        return bool(self.expert_loss or self.device_loss or self.comm_loss)

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_selection()
        self._check_groups()
        self._check_bias()

    def _check_fields(self) -> None:
        require_integers(self, "num_experts", "top_k")
        require_integers(self, "zero_experts", at_least=0)
        require_integers(self, "bias_bins", at_least=2)
        require_numbers(self, "scale")
        losses = "expert_loss", "device_loss", "comm_loss", "z_loss", "orthogonal_loss"
        require_numbers(self, "jitter", "bias_rate", "bias_ema", *losses, zero=True)
        hints = get_type_hints(RouterConfig)
        for name in ("gate_dtype", "select_by", "loss_scope", "bias_update"):
            require_choice(name, getattr(self, name), get_args(hints[name]))
        for name in (name for name, hint in hints.items() if hint is bool):
            require_choice(name, getattr(self, name), (True, False))
        for name in ("jitter", "bias_ema"):
            require(getattr(self, name) < 1, f"{name} must be below 1, got {getattr(self, name)}")
        for name, kind in (("groups", Groups), ("capacity", Capacity)):
            value = getattr(self, name)
            require(
                value is None or isinstance(value, kind),
                f"{name} must be a {kind.__name__} or None, got {value!r}",
            )

    def _check_selection(self) -> None:
        require(
            self.top_k <= self.total_experts,
            f"top_k ({self.top_k}) exceeds num_experts + zero_experts ({self.total_experts})",
        )
        require(
            not (self.has_signed_scores and self.has_balance_loss),
            f"score={self.score!r} can be negative, so it gives no probabilities for "
            "expert_loss, device_loss or comm_loss",
        )
        if self.selector.check:
            self.selector.check(self)

    def _check_groups(self) -> None:
        if self.groups is None:
            for name in ("device_loss", "comm_loss"):
                require(not getattr(self, name), f"{name} is a sum over groups: set groups")
            return
        require(
            self.selector.reads != "scores",
            f"groups limit a top-k, and select={self.select!r} would ignore them",
        )
        size, remainder = divmod(self.total_experts, self.groups.count)
        require(
            not remainder,
            f"groups.count ({self.groups.count}) must divide the {self.total_experts} experts",
        )
        require(
            self.groups.rated_by <= size,
            f"groups.rated_by ({self.groups.rated_by}) exceeds a group's {size} experts",
        )
        require(
            self.top_k <= self.groups.keep * size,
            f"top_k ({self.top_k}) exceeds the {self.groups.keep * size} experts in "
            f"groups.keep ({self.groups.keep}) groups",
        )

    def _check_bias(self) -> None:
        if self.bias_update is None:
            return
        require(
            self.selector.reads == "keys",
            f"bias_update is set, but select={self.select!r} reads no bias",
        )
        if self.bias_update != "sign":
            require(
                self.select == "top_k" and self.groups is None and self.top_k < self.total_experts,
                f"bias_update={self.bias_update!r} needs each token's first rejected expert: "
                "use select='top_k', no groups, and top_k below the number of experts",
            )
        require(
            self.bias_update != "quantile" or self.scorer.within_0_and_1,
            "bias_update='quantile' bins scores between 0 and 1: score must be 'sigmoid' or "
            f"'softmax', got {self.score!r}",
        )


def _resolve(field: str, value: Any, built_in: Mapping[str, Any]) -> Any:
    if callable(value):
        return value
    if isinstance(value, str) and ":" in value:
        try:
            function = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"{field}={value!r} cannot be imported: {error}") from error
        require(callable(function), f"{field}={value!r} is not a function")
        return function
    require_choice(field, value, built_in)
    return built_in[value]


@standard_promotion()
def check_choices(
    config: RouterConfig,
    shape: tuple[int, ...],
    token_ids: Any,
    hash_table: Any,
    segment_ids: Any,
    replay: Any,
) -> None:
    """Refuses bad ids of tokens or experts. Under `jit`, their values cannot be checked."""
    if replay is not None:
        require_shape("replay", replay, (*shape, config.width))
        require_ids("replay", replay, config.total_experts, start=-1)
    if token_ids is not None:
        require_shape("token_ids", token_ids, shape)
        if hash_table is not None:
            if segment_ids is not None:
                token_ids = zero_padded_ids(token_ids, jnp.asarray(segment_ids))
            require_ids("token_ids", token_ids, len(hash_table))


def check_hash_table(table: Any, config: RouterConfig) -> None:
    """Refuses a table that is not [vocab, top_k] distinct experts."""
    require_shape("hash_table", table, (len(table), config.top_k))
    require_ids("hash_table", table, config.total_experts)
    if not isinstance(table, jax.core.Tracer):
        repeats = np.flatnonzero((np.diff(np.sort(table, axis=1), axis=1) == 0).any(1))
        require(not repeats.size, f"hash_table repeats an expert in rows {repeats[:5].tolist()}")
