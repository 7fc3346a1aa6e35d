"""Orbax checkpoints that name layers one by one, whatever the stacking or the mesh."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from moe_jax.errors import InputError, require
from moe_jax.models.config import ModelConfig
from moe_jax.models.names import named_leaves, require_finite_weights
from moe_jax.sharding import weight_shardings
from moe_jax.train.hosts import is_leader, together
from moe_jax.train.run_folder.array_writer import Layer, checksummed_handler

DRAFT = ".orbax-checkpoint-tmp"
"""Follows the step in the name of a folder that is being written or removed."""


def saved_steps(folder: Path) -> list[int]:
    names = (path.name for path in folder.glob("*/"))
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def latest_step(folder: Path) -> int | None:
    return max(saved_steps(folder), default=None)


class Checkpoints:
    """A step's folder appears and goes by a rename, so it is never there in part."""

    def __init__(self, folder: Path, config: ModelConfig, *, keep: int | None = None) -> None:
        """Without `keep`, the folder is only read. With it, all processes take part."""
        self.folder, self.config, self.keep = folder.resolve(), config, keep
        if keep is not None:
            with together():
                if is_leader():
                    self.folder.mkdir(parents=True, exist_ok=True)
                    self._remove_drafts()
        self.latest_step = latest_step(self.folder)

    def save(self, step: int, **trees: Any) -> None:
        items = {name: ocp.args.PyTreeSave(self._layers(tree)) for name, tree in trees.items()}
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for name in items:
            handlers.add(name, ocp.args.PyTreeSave, checksummed_handler())
        path, last = self.folder / str(step), self.latest_step
        with together():
            require(not path.exists(), f"{path} is not from this run; move it")
        try:
            with ocp.Checkpointer(
                ocp.CompositeCheckpointHandler(handler_registry=handlers)
            ) as saver:
                saver.save(path, args=ocp.args.Composite(**items))
        except (OSError, ValueError) as error:  # TensorStore's failures are ValueErrors.
            self._remove_drafts()
            kept = f"That of step {last} is whole, and the same command resumes from it"
            raise OSError(
                f"checkpoint {path} could not be written: {_reason(error)}. "
                f"{kept if last else 'There is no earlier one'}."
            ) from error
        self.latest_step = step

    def best_step(self, losses: Mapping[int, float]) -> int | None:
        """The saved step with the lowest of `losses`, which may lack some."""
        scored = [step for step in saved_steps(self.folder) if step in losses]
        return min(reversed(scored), key=losses.__getitem__, default=None)

    def remove_old(self, losses: Mapping[int, float]) -> None:
        """All but the last `keep`, and the best. For one process to call."""
        best = self.best_step(losses)
        for step in saved_steps(self.folder)[: -(self.keep or 0)]:
            if step != best:
                (self.folder / str(step)).rename(self.folder / f"{step}{DRAFT}")
        self._remove_drafts()

    def restore(self, name: str, like: Any, step: int | None = None) -> Any:
        """One tree, by default the latest, placed on the current mesh. `like` may be abstract."""
        step = self.latest_step if step is None else step
        require(step is not None, f"{self.folder} holds no checkpoint")
        path, leaves = self.folder / str(step), list(named_leaves(like, self.config))
        shardings = jax.tree.leaves(weight_shardings(like))
        wanted = {
            array: jax.ShapeDtypeStruct(leaf.shape, leaf.leaf.dtype, sharding=leaf.of_layer(whole))
            for leaf, whole in zip(leaves, shardings, strict=True)
            for array in leaf.names
        }
        earlier = any(saved < (step or 0) for saved in saved_steps(self.folder))
        remedy = "remove it to use the one before" if earlier else "restore it from a copy"
        damaged = f"checkpoint {path} cannot be read; {remedy}"
        with together():  # A damaged chunk may be one that only this host reads.
            try:
                stored = ocp.StandardCheckpointHandler().restore(
                    epath.Path(path / name), args=ocp.args.StandardRestore(wanted)
                )
            except Exception as error:  # Orbax reports damage in many ways.
                raise InputError(f"{damaged}: {_reason(error)}") from error
        arrays = []
        for leaf, sharding in zip(leaves, shardings, strict=True):
            layers = [stored.pop(array) for array in leaf.names]
            stack = jax.jit(jnp.stack, out_shardings=sharding)
            arrays.append(stack(layers).block_until_ready() if leaf.stacked else layers[0])
        tree = jax.tree.unflatten(jax.tree.structure(like), arrays)
        require_finite_weights(tree, self.config, damaged)
        return tree

    def _layers(self, tree: Any) -> dict[str, Layer]:
        return {
            name: Layer(leaf.leaf, index if leaf.stacked else None)
            for leaf in named_leaves(tree, self.config)
            for index, name in enumerate(leaf.names)
        }

    def _remove_drafts(self) -> None:
        for draft in self.folder.glob(f"*{DRAFT}*"):
            shutil.rmtree(draft, ignore_errors=True)  # The next start removes any rest.


def _reason(error: BaseException) -> str:
    """The cause in a few words. TensorStore's own account fills a screen."""
    while error.__cause__ is not None:
        error = error.__cause__
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(code[1])) if code else str(error).partition("\n")[0][:300]
