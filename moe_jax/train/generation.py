"""Generation from text to text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from moe_jax.data.packing.mixture import Mixture
from moe_jax.data.tokenizing.tokenizer import Tokenizer
from moe_jax.models.decoder import Decoder
from moe_jax.models.generation import generate, stream
from moe_jax.routing import row_keys
from moe_jax.train.config import RunConfig

BATCHES_PER_CALL = 4
"""More would keep the rows fuller, and show results later."""


class Continuation(NamedTuple):
    text: str
    tokens: int
    """With the stop token, if one came."""
    has_stopped: bool


def closing_sample(model: Decoder, tokenizer: Tokenizer, corpus: Mixture, config: RunConfig) -> str:
    """After chat data, the answer to a held-out question. Otherwise any text."""
    plan, (prompt,) = config.train, tokenizer.encode(["The"])
    if corpus.has_conversations:
        training, held_out = corpus.split(config.data)
        prompt = (held_out or training).first_question(plan.seq_len)
    (new,) = continuations(
        model,
        tokenizer.stopping_at(corpus.stop_tokens),
        [prompt.tolist()],
        batch_size=1,
        max_new_tokens=plan.sample_tokens,
        temperature=0.0 if corpus.has_conversations else 0.8,
        key=jax.random.key(plan.seed),
    )
    return tokenizer.decode(prompt.tolist()) + new.text


def continuations(
    model: Decoder, tokenizer: Tokenizer, prompts: list[list[int]], batch_size: int, **options: Any
) -> Iterator[Continuation]:
    """In order, with `generate`'s options. A prompt's draws do not depend on `batch_size`."""
    options |= token_limits(model, tokenizer, options.get("stop_tokens"))
    keys = row_keys(options.pop("key", jax.random.key(0)), len(prompts))
    for start in range(0, len(prompts), size := BATCHES_PER_CALL * batch_size):
        own, own_keys = prompts[start : start + size], keys[start : start + size]
        output = generate(model, own, key=own_keys, batch_size=batch_size, **options)
        for prompt, row, n in zip(
            own, output.tokens.tolist(), output.lengths.tolist(), strict=True
        ):
            yield _continuation(tokenizer, prompt, row[:n], options["stop_tokens"])


def stream_text(
    model: Decoder, tokenizer: Tokenizer, prompt: list[int], **options: Any
) -> Iterator[str]:
    """The text of `continuations`, in pieces. A character comes once all its bytes have."""
    options |= token_limits(model, tokenizer, options.get("stop_tokens"))
    text, sent = "", 0
    for output in stream(model, [prompt], **options):
        new = output.tokens.tolist()[0][: output.lengths.item()]
        text = _continuation(tokenizer, prompt, new, options["stop_tokens"]).text
        if piece := text.rstrip("\ufffd")[sent:]:
            sent += len(piece)
            yield piece
    yield text[sent:]


def token_limits(
    model: Decoder, tokenizer: Tokenizer, stop_tokens: list[int] | None = None
) -> dict[str, Any]:
    """`generate`'s options for which tokens exist, and which end a text."""
    size = model.config.vocab_size
    # transformers adds a class's default end token, for which the model may have no row.
    stops = [*(stop_tokens or []), *(token for token in tokenizer.stop_tokens if token < size)]
    return {"stop_tokens": stops, "vocab_size": min(tokenizer.vocab_size, size)}


def _continuation(
    tokenizer: Tokenizer, prompt: list[int], new: list[int], stops: list[int]
) -> Continuation:
    has_stopped = bool(new) and new[-1] in stops
    shown = new[:-1] if has_stopped and new[-1] in tokenizer.added_tokens else new
    # Decoded with the prompt, since a token's leading space can depend on what precedes it.
    text = tokenizer.decode(prompt + shown)[len(tokenizer.decode(prompt)) :]
    return Continuation(text, len(new), has_stopped)
