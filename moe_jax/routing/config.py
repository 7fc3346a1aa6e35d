"""What a router does, as frozen values that are checked when they are made."""

import dataclasses
import math
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_type_hints

from moe_jax.errors import InputError, require, require_choice, require_integers, require_numbers
from moe_jax.routing.scores import SCORES, SIGNED_SCORES
from moe_jax.routing.selection import SELECTIONS


@dataclasses.dataclass(frozen=True)
class Groups:
    """Experts form `count` contiguous groups, and a token chooses within its best `keep`."""

    count: int
    keep: int
    rated_by: int = 1
    """A group's rating is the sum of this many of its largest keys."""

    def __post_init__(self) -> None:
        require_integers(self, "count", "keep", "rated_by")
        require(
            self.keep <= self.count,
            f"groups.keep ({self.keep}) exceeds groups.count ({self.count})",
        )


@dataclasses.dataclass(frozen=True)
class Capacity:
    """Each expert keeps `factor` times the mean load of one call and drops the rest."""

    factor: float = 1.0
    _: dataclasses.KW_ONLY
    priority: Literal["weight", "position", "choice", "random"] = "weight"
    eval_factor: float | None = None
    minimum: int = 0
    maximum: int | None = None

    def __post_init__(self) -> None:
        _require_literals(self, "priority")
        require_numbers(self, "factor")
        require_integers(self, "minimum", at_least=0)
        if self.eval_factor is not None:
            require_numbers(self, "eval_factor")
        if self.maximum is not None:
            require_integers(self, "maximum")

    def slots(self, assignments: int, num_experts: int, train: bool) -> int:
        factor = self.factor if train or self.eval_factor is None else self.eval_factor
        # Rounded first, because 1.1 * 10 is a little over 11 in floating point.
        slots = max(math.ceil(round(factor * assignments / num_experts, 6)), self.minimum, 1)
        return slots if self.maximum is None else min(slots, self.maximum)


@dataclasses.dataclass(frozen=True)
class RouterConfig:
    """The stages of a router. The defaults: softmax, top-k, normalised, dropless, no loss.

    `score` and `select` take a built-in name, a function, or "module:function".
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
    """The rule that moves the expert bias. With None, a layer has no bias."""
    bias_rate: float = 1e-3
    bias_bins: int = 1000
    bias_ema: float = 0.0

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "RouterConfig":
        """A published router, such as "deepseek_v3", with `changes` applied."""
        from moe_jax.routing.presets import PRESETS

        require_choice("preset", name, PRESETS)
        return dataclasses.replace(PRESETS[name], **changes)

    @classmethod
    def from_megatron(cls, flags: Mapping[str, Any]) -> "RouterConfig":
        """The router that these Megatron or MindSpeed-LLM flags describe."""
        from moe_jax.routing.megatron import from_megatron

        return from_megatron(flags)

    @classmethod
    def from_paddle(cls, flags: Mapping[str, Any]) -> "RouterConfig":
        """The router that these PaddleNLP gate options describe."""
        from moe_jax.routing.paddle import from_paddle

        return from_paddle(flags)

    @property
    def total_experts(self) -> int:
        """The width of the logits."""
        return self.num_experts + self.zero_experts

    @property
    def width(self) -> int:
        """The last dimension of `Routing.experts`."""
        return self.top_k

    @property
    def reads_token_ids(self) -> bool:
        """Whether the choice follows from `token_ids`, through a hash table."""
        return self.select == "hash"

    @property
    def has_signed_scores(self) -> bool:
        return self.score in SIGNED_SCORES

    @property
    def draws_noise(self) -> bool:
        """Whether training may need a key."""
        quiet = self.select in ("top_k", "hash", "fixed", "sinkhorn")
        return bool(
            self.jitter or not quiet or (self.capacity and self.capacity.priority == "random")
        )

    @property
    def has_balance_loss(self) -> bool:
        return bool(self.expert_loss or self.device_loss or self.comm_loss)

    @property
    def score_function(self) -> Callable[..., Any]:
        return _resolve("score", self.score, SCORES)

    @property
    def select_function(self) -> Callable[..., Any]:
        return _resolve("select", self.select, SELECTIONS)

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
        _require_literals(self, "gate_dtype", "select_by", "loss_scope", "bias_update")
        for name in (
            "normalize",
            "normalize_after_drop",
            "straight_through",
            "count_first_choice_only",
        ):
            require_choice(name, getattr(self, name), (True, False))
        for name in ("jitter", "bias_ema"):
            require(getattr(self, name) < 1, f"{name} must be below 1, got {getattr(self, name)}")
        for name, kind in (("groups", Groups), ("capacity", Capacity)):
            value = getattr(self, name)
            require(
                value is None or isinstance(value, kind),
                f"{name} must be a {kind.__name__} or None, got {value!r}",
            )
        _resolve("score", self.score, SCORES)
        _resolve("select", self.select, SELECTIONS)

    def _check_selection(self) -> None:
        require(
            self.top_k <= self.total_experts,
            f"top_k ({self.top_k}) exceeds num_experts + zero_experts ({self.total_experts})",
        )
        require(
            not (self.has_balance_loss and self.score in SIGNED_SCORES),
            f"score={self.score!r} can be negative, so it gives no probabilities for "
            "expert_loss, device_loss or comm_loss",
        )
        if self.select == "sparsemixer":
            require(
                self.top_k == 2 and self.score == "softmax",
                "select='sparsemixer' is defined for top_k=2 and score='softmax', "
                f"got {self.top_k} and {self.score!r}",
            )

    def _check_groups(self) -> None:
        if self.groups is None:
            for name in ("device_loss", "comm_loss"):
                require(not getattr(self, name), f"{name} is a sum over groups: set groups")
            return
        require(
            self.select not in IGNORE_BIAS_AND_GROUPS,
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
            self.select not in (*IGNORE_BIAS_AND_GROUPS, "hash", "fixed"),
            f"bias_update is set, but select={self.select!r} reads no bias",
        )
        if self.bias_update != "sign":
            require(
                self.select == "top_k" and self.groups is None and self.top_k < self.total_experts,
                f"bias_update={self.bias_update!r} needs each token's first rejected expert: "
                "use select='top_k', no groups, and top_k below the number of experts",
            )
        require(
            self.bias_update != "quantile" or self.score in ("sigmoid", "softmax"),
            "bias_update='quantile' bins scores between 0 and 1: score must be 'sigmoid' or "
            f"'softmax', got {self.score!r}",
        )


IGNORE_BIAS_AND_GROUPS = ("sinkhorn", "gumbel", "gumbel_after_first", "sparsemixer")


def _require_literals(config: object, *fields: str) -> None:
    hints = get_type_hints(type(config))
    for field in fields:
        require_choice(field, getattr(config, field), get_args(hints[field]))


def _resolve(field: str, value: Any, built_in: Mapping[str, Any]) -> Callable[..., Any]:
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
