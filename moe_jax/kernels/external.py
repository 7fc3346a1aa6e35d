"""Calls into Pallas and other libraries' kernels, which know nothing of `shard_map`'s types."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import ManualAxisType

from moe_jax._compat import check_vma
from moe_jax.kernels.autodiff import not_differentiable, with_backward_pass
from moe_jax.manual_axes import vary, vary_together, varying_axes

Tree = TypeVar("Tree")


def without_types(kernel: Callable[..., Tree], *operands: Any, **options: Any) -> Tree:
    """Calls a Pallas kernel, which does not say how its result varies.

    The kernel sees operands that seem not to vary, so it belongs under a custom VJP.
    """
    axes, operands = varying_axes(operands), not_differentiable(operands)
    plain = jax.tree.map(_forget.bind, operands) if axes else operands
    with check_vma(False):
        result = kernel(*plain, **options)
    return vary(result, axes)


def differentiable_without_types(
    kernel: Callable[..., Tree], *operands: Any, **options: Any
) -> Tree:
    """The same, for a kernel that brings its own gradient."""
    run = partial(kernel, **options)

    def backward(pull_back: Any, cotangent: Any) -> tuple[Any]:
        def pull(pull_back: Any, cotangent: Any) -> Any:
            floats = pull_back(cotangent)
            return jax.tree.map(lambda d: None if d.dtype == jax.dtypes.float0 else d, floats)

        return (without_types(pull, pull_back, cotangent),)

    call = with_backward_pass(
        lambda operands: without_types(partial(jax.vjp, run), *operands),
        backward,
        primal=lambda operands: without_types(run, *operands),
    )
    return call(vary_together(operands))


_forget = Primitive("forget_varying")
_forget.def_abstract_eval(lambda x: x.update(manual_axis_type=ManualAxisType()))
mlir.register_lowering(_forget, lambda _, x: [x])
batching.defvectorized(_forget)
