"""Whether a router looks at one token alone, read from the trace of its score and its selection.

The batch and the sequence are given prime lengths that no other axis has, so each array's shape
says which of its axes run over tokens.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array

from moe_jax._compat import standard_promotion
from moe_jax.documents import Documents, Extent
from moe_jax.errors import require
from moe_jax.routing.candidates import Candidates
from moe_jax.routing.config import RouterConfig

TOKENS = 4099, 4111
PLACES = "row", "index", "start", "real_before"


@functools.cache
@standard_promotion()
def require_per_token(config: RouterConfig) -> None:
    """Refuses a router whose result for a token can depend on its batch, or its place there."""
    rule = "batch_invariant needs a router that looks at one token alone"
    remedy = "change the router, or leave the mode off and replay its choices"
    require(not config.capacity, f"{rule}, and a capacity is shared by the batch; {remedy}")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        fault = "pools over tokens" if config.selector.pools_tokens else next(_faults(config), None)
    score, select = (getattr(x, "__name__", x) for x in (config.score, config.select))
    require(
        not fault, f"{rule}, and with score={score!r} and select={select!r} it {fault}; {remedy}"
    )


class _WithoutNoise(Candidates):
    """Noise follows a token's place, and batch invariance leaves it out."""

    def uniform(self, width: int) -> Array:
        return jnp.zeros((*self.real.shape, width))


def _faults(config: RouterConfig) -> Iterator[str]:
    def choose(places: Sequence[Array], logits: Array, ids: Array, train: bool) -> Any:
        documents = Documents(ids != 0, *places, Extent(TOKENS, packed=True))  # type: ignore[call-arg, arg-type]
        bias = jnp.zeros(config.total_experts) if config.bias_update else None
        scores, key = config.scorer.function(logits), jax.random.key(0)
        return scores, config.selector(
            _WithoutNoise(config, logits, scores, documents, bias, ids, None, key, train)
        )

    ids = jax.ShapeDtypeStruct(TOKENS, jnp.int32)
    logits = jax.ShapeDtypeStruct((*TOKENS, config.total_experts), jnp.float32)
    for train in (False, True):
        traced = functools.partial(choose, train=train)
        program = jax.make_jaxpr(traced)([ids] * len(PLACES), logits, ids).jaxpr
        read = {id(atom) for equation in program.eqns for atom in equation.invars}
        for name, variable in zip(PLACES, program.invars, strict=False):
            if id(variable) in read:
                yield f"reads a token's place (documents.{name})"
        yield from _faults_of(program)


def _faults_of(program: Jaxpr) -> Iterator[str]:
    if any(_token_lengths(constant) > 1 for constant in program.constvars):
        yield "holds a constant for each token's place"
    for equation in program.eqns:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        kept = math.gcd(*map(_token_lengths, equation.outvars))
        is_call = inner and name not in ("reduce", "reduce_window") and "scatter" not in name
        pools = not is_call and any(kept % _token_lengths(x) for x in equation.invars)
        if pools or math.gcd(math.prod(_lengths_crossed(equation)), math.prod(TOKENS)) > 1:
            yield f"has a {name} across tokens"
        for body in inner:
            yield from _faults_of(body)


def _token_lengths(atom: Any) -> int:
    """The product of those of `TOKENS` over which an array runs."""
    return math.gcd(math.prod(atom.aval.shape), math.prod(TOKENS))


def _lengths_crossed(equation: JaxprEqn) -> list[int]:
    """Of the axes along which an operation moves or counts, though its result may keep them."""
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return [params["length"]]
    if name == "iota":
        return [params["shape"][params["dimension"]]]
    axes: Sequence[int] = ()
    if name == "gather":
        axes = params["dimension_numbers"].start_index_map
    elif name.startswith("scatter"):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
    elif name.startswith("cum") or name == "top_k":
        axes = [params["axis"]]
    elif name in ("sort", "concatenate"):
        axes = [params["dimension"]]
    elif name == "rev":
        axes = params["dimensions"]
    elif name == "pad":
        axes = [axis for axis, widths in enumerate(params["padding_config"]) if any(widths)]
    elif name.startswith("reduce_window"):
        axes = [axis for axis, width in enumerate(params["window_dimensions"]) if width > 1]
    return [equation.invars[0].aval.shape[axis] for axis in axes]  # type: ignore[attr-defined]
