"""Tells XLA's CPU compiler where to stop fusing.

It copies a cheap producer, with all that leads to it, into each of its consumers. Every kernel
then repeats that work and is unlike any other, and each distinct one takes 20 ms or more to
compile. Between stored values, all layers and their recomputations share their kernels.
"""

from typing import TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.devices import device_class

Tree = TypeVar("Tree")


def materialized(tree: Tree) -> Tree:
    """The same arrays. A CPU computes each once and stores it, and likewise its gradient."""
    if device_class() != "cpu" or is_batch_invariant():  # It would change one token's bits.
        return tree
    return jax.tree.map(_materialize.bind, tree)


_identity = jax.jit(lax.optimization_barrier)


def _through_a_call(x: Array) -> Array:
    # jax 0.10 removes barriers before it fuses. A call stays, and copies nothing.
    with set_xla_metadata(inlineable="false"):
        return _identity(x)


_materialize = Primitive("materialize")
_materialize.def_impl(lambda x: x)
_materialize.def_abstract_eval(lambda x: x)
mlir.register_lowering(_materialize, lambda _, x: [x])
mlir.register_lowering(_materialize, mlir.lower_fun(_through_a_call, False), platform="cpu")
ad.deflinear2(_materialize, lambda cotangent, _: [_materialize.bind(cotangent)])
batching.defvectorized(_materialize)
