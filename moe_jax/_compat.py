"""Every use of a private JAX name, and every difference between versions."""

import contextlib
from collections.abc import Iterator

import jax
from jax._src import config, core
from jax._src import mesh as mesh_context


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """JAX's default promotion of ranks and dtypes, whatever the caller chose for their own code.

    It decorates the public functions, and the backward rules, which JAX traces later.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


check_vma = config._check_vma
"""Whether `shard_map` tracks which axes a value varies over: `.value`, or a context manager."""


def vmapped_mesh_axes() -> frozenset[str]:
    """The mesh axes that an enclosing `vmap` spreads its batch over."""
    axes = core.get_axis_env()
    return frozenset({*axes.spmd_axis_names, *axes.explicit_mesh_axis_names})


def legacy_mesh() -> jax.sharding.Mesh:
    """The mesh of `with mesh:`, which is empty outside one."""
    return mesh_context.thread_resources.env.physical_mesh
