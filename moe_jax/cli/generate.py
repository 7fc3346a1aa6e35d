"""`moe-jax generate`."""

from typing import Annotated

import typer

from moe_jax.cli.arguments import ModelArguments, Simulate, split_arguments
from moe_jax.cli.console import printable


def generate_command(
    prompt: Annotated[list[str], typer.Option(help="Text to continue. Repeat it for a batch.")],
    arguments: ModelArguments = None,
    chat: Annotated[
        bool,
        typer.Option("--chat", help="Put each prompt in the chat template, and print the answer."),
    ] = False,
    system: Annotated[str | None, typer.Option(help="The system message, with --chat.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=0)] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = 1.0,
    stop_token: Annotated[
        list[int] | None, typer.Option(help="An id that ends the text, beside end-of-text.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    simulate: Simulate = False,
) -> None:
    """Continue one or more prompts, or answer them."""
    import jax

    from moe_jax.cli.source import open_model
    from moe_jax.data.files.records import is_text
    from moe_jax.errors import require
    from moe_jax.models.sampling import Sampler
    from moe_jax.train.generation import as_chat, continue_texts

    Sampler(temperature, top_k, top_p)  # Refuses bad values before the weights are loaded.
    for text in prompt:
        require(text, "--prompt is empty")
        require(is_text(text), "--prompt is not UTF-8 text")
    require(chat or system is None, "--system needs --chat")
    with open_model(*split_arguments(arguments), simulate) as source:
        texts = [as_chat(source.tokenizer, system, text) for text in prompt] if chat else prompt
        continuations = continue_texts(
            source.load(),
            source.tokenizer.stopping_after_turns() if chat else source.tokenizer,
            texts,
            marked=not chat,  # A template writes its own start token.
            stop_tokens=stop_token,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            key=jax.random.key(seed),
        )
    results = (new if chat else text + new for text, new in zip(prompt, continuations, strict=True))
    typer.echo(printable("\n---\n".join(results)))
