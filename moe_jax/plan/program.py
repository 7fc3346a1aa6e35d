"""Reads collectives and memory from a traced program, whose shapes are one device's."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

NAMES = {
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "ppermute": "permute",
    "psum_invariant": "all-reduce",
    "psum": "all-reduce",
    "pmax": "all-reduce",
}
VIEWS = ("pvary", "forget_varying", "reshape", "squeeze", "stop_gradient", "optimization_barrier")


class Collective(NamedTuple):
    """All those of one kind over the same axes, in one optimizer step."""

    kind: str
    axes: tuple[str, ...]
    repeats: bool
    """Inside a loop whose length depends on the data. It is counted for one iteration."""
    calls: int
    bytes_sent: int
    """By one device, with a ring algorithm."""


def collectives(jaxpr: Jaxpr, sizes: Mapping[str, int]) -> list[Collective]:
    calls: Counter[Any] = Counter()
    sent: Counter[Any] = Counter()
    for eqn, times, repeats in _walk(jaxpr, 1, False):
        if (kind := NAMES.get(eqn.primitive.name)) is None:
            continue
        named = jax.tree.leaves([eqn.params.get("axis_name"), eqn.params.get("axes")])
        axes = tuple(name for name in sizes if name in named)
        n = math.prod(sizes[name] for name in axes)
        shares = {"all-gather": n - 1, "permute": 1, "all-reduce": 2 * (n - 1) / n}
        calls[kind, axes, repeats] += times
        own = sum(_bytes(var.aval) for var in eqn.invars)
        sent[kind, axes, repeats] += round(times * own * shares.get(kind, (n - 1) / n))
    rows = (Collective._make((*key, calls[key], total)) for key, total in sent.most_common())
    return sorted(rows, key=lambda row: row.repeats)


def _walk(jaxpr: Jaxpr, times: int, repeats: bool) -> Iterator[tuple[JaxprEqn, int, bool]]:
    for eqn in jaxpr.eqns:
        yield eqn, times, repeats
        length = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for inner in _inner(eqn):
            yield from _walk(inner, times * length, repeats or eqn.primitive.name == "while")


def peak_bytes(jaxpr: Jaxpr, on_device: bool = False) -> int:
    """The most that is alive at once, beside the inputs, if nothing were fused or reordered.

    Outside `shard_map` shapes are global, and only what a `shard_map` returns is counted.
    """
    last_use = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in _variables(eqn.invars)}
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))
    alive: dict[Var, int] = {}
    peak = 0
    for i, eqn in enumerate(jaxpr.eqns):
        name, inner = eqn.primitive.name, _inner(eqn)
        inside = on_device or name == "shard_map"
        within = max((peak_bytes(program, inside) for program in inner), default=0)
        sizes = _result_bytes(eqn, on_device)
        if name in VIEWS:
            sizes = [alive.get(var, 0) if isinstance(var, Var) else 0 for var in eqn.invars]
        elif name == "scan":  # Its carry is counted within, and its stacked results are not.
            results: Any = zip(sizes, eqn.outvars, inner[0].outvars, strict=True)
            stacked = sum(size for size, out, one in results if out.aval.ndim > one.aval.ndim)
            peak = max(peak, sum(alive.values()) + within + stacked)
        else:
            peak = max(peak, sum(alive.values()) + max(within, sum(sizes)))
        alive |= zip(eqn.outvars, sizes, strict=False)
        alive = {var: size for var, size in alive.items() if last_use.get(var, i) > i}
    return peak


def _result_bytes(eqn: JaxprEqn, on_device: bool) -> list[int]:
    if on_device:
        return [_bytes(var.aval) for var in eqn.outvars]
    if eqn.primitive.name not in ("shard_map", "jit"):
        return [0] * len(eqn.outvars)
    (inner,) = _inner(eqn)
    inside = eqn.primitive.name == "shard_map"
    made = {
        var: size
        for step in inner.eqns
        for var, size in zip(step.outvars, _result_bytes(step, inside), strict=True)
        if step.primitive.name not in VIEWS
    }
    return [made.get(var, 0) if isinstance(var, Var) else 0 for var in inner.outvars]


def _inner(eqn: JaxprEqn) -> list[Jaxpr]:
    if eqn.primitive.name == "pallas_call":
        return []
    # Branches choose a platform, and the last is the accelerator's.
    programs = list(jaxprs_in_params(eqn.params))
    return programs[-1:] if eqn.primitive.name == "cond" else programs


def _variables(atoms: Any) -> Iterator[Var]:
    return (atom for atom in atoms if isinstance(atom, Var))


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize
