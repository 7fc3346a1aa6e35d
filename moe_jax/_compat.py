"""Every use of a private JAX name, and every difference between versions."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config, core
from jax._src import mesh as mesh_context

JAX_VERSION = jax.__version__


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


def is_tracing() -> bool:
    """Whether this runs under `jit` or another transformation, where the host sees no values."""
    return not core.trace_state_clean()


def legacy_mesh() -> jax.sharding.Mesh:
    """The mesh of `with mesh:`, which is empty outside one."""
    return mesh_context.thread_resources.env.physical_mesh


def has_mosaic_gpu() -> bool:
    return jax.__version_info__ >= (0, 11, 2)


def cpu_matmul_transposes() -> bool:
    """Whether a CPU's fast matmul takes a transposed left operand."""
    return jax.__version_info__ >= (0, 12)


def options_for_a_step(dtype: str) -> dict[str, str]:
    """On a CPU, jax 0.10 would keep a float32 copy of each bfloat16 stack that a scan slices."""
    widens = dtype == "bfloat16" and jax.__version_info__ < (0, 12)
    if widens and jax.default_backend() == "cpu":
        return {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
    return {}


def is_pallas_interpreted() -> bool:
    return bool(config.pallas_tpu_interpret_mode_context_manager.value)


# Pallas and tokamax are imported late: they take a while to load, and a CPU needs neither.


def read_only_ref() -> Any:
    """The type of a reference that inline Mosaic GPU code only reads. jax 0.12 can say so."""
    from jax.experimental.pallas.mosaic_gpu import RefType

    options: Any = {"write": False} if hasattr(RefType, "write") else {}
    return RefType(**options)


def teach_mosaic_gpu_to_add_tangents() -> None:
    """An activation's gradient adds with a primitive of its own, which Pallas does not know."""
    from jax._src.pallas.mosaic_gpu import lowering
    from jax.extend.core.primitives import add_jaxvals_p

    for rules in lowering.mosaic_lowering_rules.values():
        if jax.lax.add_p in rules:
            rules.setdefault(add_jaxvals_p, rules[jax.lax.add_p])


def tokamax_mask(**bounds: Any) -> Any:
    """Only the operation that takes this mask is public."""
    from tokamax._src.ops.attention.base import Mask

    return Mask(**bounds)


def lazily_sharded(kind: Any, value: Any, **metadata: Any) -> Any:
    """A Flax variable whose `out_sharding` is only metadata, so that it needs no mesh."""
    return kind(value, **metadata | _LinenBox(kind).metadata)


@dataclasses.dataclass(frozen=True)
class _LinenBox:
    """Flax 0.12.12 drops `eager_sharding` on the way to Linen, and then needs a mesh to return."""

    kind: type

    @property
    def metadata(self) -> dict[str, Any]:
        return {"eager_sharding": False, "linen_meta_type": self}

    def from_nnx_metadata(self, metadata: dict[str, Any]) -> Any:
        from flax.nnx.bridge import NNXMeta

        return NNXMeta(self.kind, metadata.pop("value"), metadata | self.metadata)


def let_tabulate_show_records() -> None:
    """`nnx.tabulate` fails on a dataclass in a tuple, such as `(y, stats)`. This shows its name."""
    from flax.nnx import summary

    show: Any = getattr(summary, "_maybe_pytree_to_dict", None)

    def is_record(node: Any) -> bool:
        return type(node) not in (tuple, list, dict, str, type(None))

    def name(node: Any) -> Any:
        return type(node).__name__ if is_record(node) else node

    def show_records(pytree: Any) -> Any:
        if is_record(pytree) and jax.tree.leaves(pytree):  # On its own, Flax can show its fields.
            return show(pytree)
        return show(jax.tree.map(name, pytree, is_leaf=is_record))

    summary._maybe_pytree_to_dict = show_records
