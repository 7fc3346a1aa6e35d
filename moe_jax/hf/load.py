"""`load_pretrained`: checks every tensor's name and shape, then reads them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.errors import require
from moe_jax.hf.adapters.read import attach, read_factors, with_new_rows
from moe_jax.hf.adapters.stored import StoredAdapter, find_adapter
from moe_jax.hf.arrays import read_array
from moe_jax.hf.derived import derive_absent
from moe_jax.hf.families import family_of
from moe_jax.hf.families.common import Settings
from moe_jax.hf.files import Location, adapter_base, pinned, resolve_revision
from moe_jax.hf.multimodal import find_prefix
from moe_jax.hf.origin import TOKENIZER_FILES, Origin, read_files
from moe_jax.hf.quantized import Tensor, pair_with_scales, scale_blocks
from moe_jax.hf.settings import pretrained_settings, read_config
from moe_jax.hf.sources import Source, first_present
from moe_jax.hf.tensors import StoredTensor, list_tensors
from moe_jax.hf.unused import announce, carried, is_unused, other_files
from moe_jax.kernels.common import Implementation
from moe_jax.kernels.quantized import Format, is_quantized
from moe_jax.layers.lora import slots_of
from moe_jax.layers.quantize import quantize as quantize_module
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.names import Named, named_leaves
from moe_jax.models.remat import Remat
from moe_jax.sharding import Axes, weight_shardings


def load_pretrained(
    source: Location,
    revision: str | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike | None = None,
    quantize: Format | None = None,
    merge: bool = False,
    axes: Axes | None = None,
    implementation: Implementation | None = None,
    remat: Remat = True,
    batch_invariant: bool = False,
    config: ModelConfig | None = None,
) -> Decoder:
    """Loads a Hugging Face checkpoint as a `Decoder` in evaluation mode.

    The model maps [batch, seq] token ids to [batch, seq, vocab] logits. Of a multimodal checkpoint
    it is the text model. A checkpoint's quantised weights are dequantised.

    Under a mesh its weights arrive sharded, and a host keeps only its devices' parts.

    Args:
        source: a folder or a hub id, with safetensors weights. A PEFT adapter gives its base model
            with the adapters on it.
        revision: a hub model's branch, tag or commit. None is main.
        dtype: of the computation. This and the other options are `Decoder`'s.
        param_dtype: None is `dtype`. Expert biases and other small state stay float32.
        quantize: "int8" or "int4" has the effect of `mj.quantize`, on each layer as it is read.
        merge: add an adapter to the weights as they are read.
        config: replaces `pretrained_config(source)`, for instance to add a balance loss.
    """
    revision = resolve_revision(source, revision)
    settings = pretrained_settings(source, revision)
    read_config(source, settings)  # Refuses before the weights are downloaded.
    files, stored = read_files(source, TOKENIZER_FILES, revision), list_tensors(source, revision)
    family, config = family_of(settings), config or read_config(source, settings, stored)
    prefix, others = find_prefix(stored), other_files(source, revision, settings)
    spellings = family.sources(config, prefix)
    tensors, unused = _split_off_unused(stored, settings, is_unused(settings, config, prefix))
    base = adapter_base(source, revision) or pinned(source, revision)
    if adapter := find_adapter(source, revision):
        replaced = _replaced_by(adapter, tensors, spellings, config)
        tensors |= replaced
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    options: dict[str, Any] = {"implementation": implementation, "remat": remat, "axes": axes}
    options |= {"dtype": dtype, "param_dtype": dtype if param_dtype is None else param_dtype}
    options["batch_invariant"] = batch_invariant

    def build() -> Decoder:
        model = Decoder(config, **options, rngs=nnx.Rngs(0))
        if quantize is not None:
            quantize_module(model, quantize)
        return model

    graph, state = nnx.split(abstract := jax.eval_shape(build))

    def sources_of(leaf: Named) -> list[Source]:
        return [first_present(spellings(name), leaf.shape, tensors) for name in leaf.names]

    plan = [(leaf, sources_of(leaf)) for leaf in named_leaves(state, config, is_quantized)]
    if config.tie_embeddings:
        _drop_tied_head(spellings, tensors)
    tensors |= derive_absent((x for _, sources in plan for x in sources), tensors, config, files)
    _check_tensors(source, plan, tensors)
    shardings = jax.tree.leaves(weight_shardings(state, axes), is_quantized)
    leaves = [leaf for leaf, _ in plan]
    merging: list[Any] = [None] * len(plan)
    if adapter:
        factors = read_factors(adapter, leaves, family, config)
        # What has no place for an adapter, such as a router, is merged in any case.
        is_merged = [merge or not slot.takes_adapter for slot in slots_of(abstract)]
        merging = [pair if now else None for pair, now in zip(factors, is_merged, strict=True)]
        attached = [None if now else pair for pair, now in zip(factors, is_merged, strict=True)]
    arrays = [
        read_array(leaf, sources, sharding, tensors, config.router, pair)
        for (leaf, sources), sharding, pair in zip(plan, shardings, merging, strict=True)
    ]
    model = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state, is_quantized), arrays))
    if adapter:
        attach(model, leaves, attached)
    model.eval()
    is_base = not (adapter and (replaced or any(merging)))
    model.origin = Origin(
        settings, files, dtypes, unused, prefix, others, base if is_base else None
    )
    return model


def _split_off_unused(
    stored: dict[str, StoredTensor], settings: Settings, is_unused: Callable[[str], bool]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The model's tensors, and the others. As in transformers, its RoPE tables are neither."""
    unused = {name: tensor for name, tensor in stored.items() if is_unused(name)}
    own = {
        name: tensor
        for name, tensor in stored.items()
        if name not in unused and not name.endswith("rotary_emb.inv_freq")
    }
    announce(unused)
    return pair_with_scales(own, scale_blocks(settings)), carried(unused, settings)


def _replaced_by(
    adapter: StoredAdapter,
    tensors: dict[str, Tensor],
    spellings: Callable[[str], list[Source]],
    config: ModelConfig,
) -> dict[str, Tensor]:
    """The tensors that an adapter changes whole. An untied head is added to `tensors`."""
    replaced: dict[str, Tensor] = dict(adapter.replacements())
    head, embedding = (first_present(spellings(x), (), tensors).name for x in ("head", "embedding"))
    replaced |= with_new_rows(adapter, tensors | replaced)
    if config.tie_embeddings:
        tensors.pop(head, None)
        replaced.pop(head, None)
    elif head not in tensors and embedding in tensors:
        tensors[head] = replaced[embedding] if adapter.new_rows(embedding) else tensors[embedding]
    return replaced


def _drop_tied_head(spellings: Callable[[str], list[Source]], tensors: dict[str, Tensor]) -> None:
    """Some checkpoints store a tied head as a second copy of the embedding."""
    head, embedding = (
        first_present(spellings(name), (), tensors).name for name in ("head", "embedding")
    )
    if head in tensors and embedding in tensors:
        require(
            np.array_equal(tensors.pop(head).read(), tensors[embedding].read(), equal_nan=True),
            f"tie_word_embeddings is set, but tensor {head} differs from {embedding}",
        )


def _check_tensors(
    checkpoint: object, plan: list[tuple[Named, list[Source]]], tensors: dict[str, Tensor]
) -> None:
    expected = {
        name: shape
        for leaf, sources in plan
        for source in sources
        for name, shape in source.tensors(leaf.shape).items()
    }
    faults = {
        "missing": [name for name in expected if name not in tensors],
        "unused": [name for name in tensors if name not in expected],
        "misshapen": [
            f"{name} is {tensors[name].shape}, expected {shape}"
            for name, shape in expected.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    lines = [
        f"\n  {len(names)} {fault}: {'; '.join(names[:8])}{'; ...' if names[8:] else ''}"
        for fault, names in faults.items()
        if names
    ]
    require(not lines, f"the tensors of {checkpoint} do not fit its config:{''.join(lines)}")
