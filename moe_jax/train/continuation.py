"""Generation from text to text."""

from typing import Any

import jax

from moe_jax.data.corpus import Corpus
from moe_jax.data.records import Conversation
from moe_jax.data.tokenizer import Tokenizer
from moe_jax.models.decoder import Decoder
from moe_jax.models.generation import generate
from moe_jax.train.config import RunConfig


def as_chat(tokenizer: Tokenizer, system: str | None, prompt: str) -> str:
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    return tokenizer.chat_template.render(Conversation("--prompt", messages), invite_answer=True)


def closing_sample(model: Decoder, tokenizer: Tokenizer, corpus: Corpus, config: RunConfig) -> str:
    """After chat data, the answer to a held-out question. Otherwise any text."""
    plan, (prompt,) = config.train, tokenizer.encode(["The"])
    if corpus.keeps_documents_whole:
        training, held_out = corpus.split(config.data)
        prompt = (held_out or training).first_question(plan.seq_len)
    output = generate(
        model,
        [prompt.tolist()],
        max_new_tokens=plan.sample_tokens,
        temperature=0.0 if corpus.keeps_documents_whole else 0.8,
        stop_tokens=tokenizer.stop_tokens,
        key=jax.random.key(plan.seed),
    )
    return tokenizer.decode(prompt.tolist() + output.tokens.tolist()[0][: int(output.lengths[0])])


def continue_texts(
    model: Decoder,
    tokenizer: Tokenizer,
    texts: list[str],
    *,
    marked: bool = True,
    stop_tokens: list[int] | None = None,
    **options: Any,
) -> list[str]:
    stops = [*(stop_tokens or []), *tokenizer.stop_tokens]
    prompts = [ids.tolist() for ids in tokenizer.encode(texts, marked=marked)]
    output = generate(model, prompts, stop_tokens=stops, **options)
    rows = zip(prompts, output.tokens.tolist(), output.lengths.tolist(), strict=True)
    # Decoded with the prompt, since a token's leading space can depend on what precedes it.
    return [
        tokenizer.decode(prompt + new[:length])[len(tokenizer.decode(prompt)) :]
        for prompt, new, length in rows
    ]
