"""Makes a run's folder ready for its next step: new, or checked against what it holds."""

import contextlib
import logging
import shutil
from collections.abc import Iterator

import jax

from moe_jax.data.corpus import RECORD, Corpus, CorpusRecord
from moe_jax.data.files import find_files
from moe_jax.data.tokenizer import Tokenizer
from moe_jax.data.tokenizing import open_corpus, source_digest, tokenized_folder, write_corpus
from moe_jax.errors import InputError, require
from moe_jax.hf.fit import fitting_settings
from moe_jax.train.checkpoints import Checkpoints, latest_step
from moe_jax.train.config import RunConfig
from moe_jax.train.hosts import is_leader, together, warn_of_idle_devices
from moe_jax.train.models import require_runnable
from moe_jax.train.resuming import require_same_corpus, require_same_run, require_shared
from moe_jax.train.run_folder import RunFolder, writing_to


@contextlib.contextmanager
def open_run(
    config: RunConfig, tokenizer: Tokenizer, folder: RunFolder, retune: bool
) -> Iterator[tuple[Corpus, Checkpoints]]:
    """The leader alone locks the folder and tokenizes. All map its tokens."""
    with contextlib.ExitStack() as stack:
        with together():
            require_runnable(config, training=True)
            if is_leader():
                stack.enter_context(folder.locked())
                with writing_to(folder.path):
                    _claim(folder, config, tokenizer, retune)
                warn_of_idle_devices(config)
                _warn_if_no_family_fits(config, folder)
        with together():
            if jax.process_count() > 1:
                require_shared(folder, config)
            corpus = stored_corpus(folder)
        keep = config.train.keep_checkpoints
        yield corpus, Checkpoints(folder.checkpoints, config.model, keep=keep)


def stored_corpus(folder: RunFolder) -> Corpus:
    """What the run trains on, with its held-out end."""
    place = tokenized_folder(folder.config().data) or folder.corpus
    require_same_corpus(folder, CorpusRecord.read(place).fingerprint)
    return Corpus.mapped(place)


def _claim(folder: RunFolder, config: RunConfig, tokenizer: Tokenizer, retune: bool) -> None:
    """Changes nothing that the folder holds until all is known to fit."""
    if folder.record.exists():
        folder.config()  # A folder of another format is refused before Orbax tidies it.
    if done := latest_step(folder.checkpoints):
        require_same_run(folder, config, retune)
        steps = config.train.steps
        require(done <= steps, f"{folder.path} is at step {done}, past train.steps={steps}")

    draft = folder.path / ".corpus.partial"
    try:
        if (place := tokenized_folder(config.data)) is None:
            files, place = find_files(config.data.path), folder.corpus
            source = source_digest(files, config.data, tokenizer)
            if not (place / RECORD).exists() or CorpusRecord.read(place).source != source:
                draft.mkdir(exist_ok=True)
                write_corpus(files, config.data, tokenizer, place := draft, source)
        open_corpus(place, tokenizer, config.model.vocab_size).split(config.data)
        fingerprint = CorpusRecord.read(place).fingerprint
        if done:
            require_same_corpus(folder, fingerprint)
        else:
            shutil.rmtree(folder.base, ignore_errors=True)
        folder.write_record(config, tokenizer, fingerprint)
        if place == draft:
            shutil.rmtree(folder.corpus, ignore_errors=True)
            draft.rename(folder.corpus)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _warn_if_no_family_fits(config: RunConfig, folder: RunFolder) -> None:
    """At the export, it would be too late to change the model."""
    try:
        fitting_settings(config.model, folder.pretrained_settings() or {})
    except InputError as error:
        logging.getLogger(__name__).warning("This run cannot be exported: %s", error)
