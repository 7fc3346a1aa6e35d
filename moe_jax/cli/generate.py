"""`moe-jax generate`."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moe_jax.cli.arguments import ModelArguments, Simulate, output_path, split_arguments
from moe_jax.cli.console import printable

if TYPE_CHECKING:
    from moe_jax.train.generation import Continuation
    from moe_jax.train.prompts import Prompt


def generate_command(
    arguments: ModelArguments = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="Text to continue. Repeat it for a batch.")
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help='A prompt on each line, or records with "prompt" or "messages".'
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(parser=output_path, metavar="FILE", help="Write JSON Lines; - is stdout."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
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
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts at a time.")] = 16,
    simulate: Simulate = False,
) -> None:
    """Continue one or more prompts, or answer them. A single one is printed as it comes."""
    import jax

    from moe_jax.cli.source import open_model
    from moe_jax.errors import require
    from moe_jax.models.sampling import make_sampler
    from moe_jax.train.generation import continuations, stream_text
    from moe_jax.train.prompts import parse_prompt, read_records

    make_sampler(temperature, top_k, top_p)  # Refuses bad values before the weights are loaded.
    records = [("--prompt", text) for text in prompt or ()]
    records += read_records(prompts.expanduser()) if prompts else []
    require(records, f"{prompts} holds no prompt" if prompts else "give --prompt or --prompts")
    asked = [parse_prompt(where, record, chat, system) for where, record in records]
    require(len({x.is_chat for x in asked}) == 1, f"{prompts} mixes texts and messages; add --chat")
    if out and str(out) != "-" and out.exists():
        require(overwrite, f"{out} exists; choose another file, or add --overwrite")
        require(not (prompts and out.samefile(prompts.expanduser())), f"{out} holds the prompts")

    with open_model(*split_arguments(arguments), simulate) as source:
        tokenizer = source.tokenizer
        ids = [x.token_ids(tokenizer) for x in asked]
        tokenizer = tokenizer.stopping_after_turns() if asked[0].is_chat else tokenizer
        options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        options |= {"stop_tokens": stop_token, "max_new_tokens": max_new_tokens}
        options["key"], model = jax.random.key(seed), source.load()
        if out is None and len(asked) == 1:
            pieces = stream_text(model, tokenizer, ids[0], **options)
            _show(asked[0], pieces)
            return
        results = zip(
            asked, continuations(model, tokenizer, ids, batch_size, **options), strict=True
        )
        if out:
            _write_lines(results, out)
            return
        for i, (one, result) in enumerate(results):
            typer.echo("---\n" * bool(i), nl=False)
            _show(one, [result.text])


def _show(prompt: "Prompt", pieces: Iterable[str]) -> None:
    start = prompt.content if isinstance(prompt.content, str) else ""
    for piece in pieces:  # An error in the first token comes before any text.
        typer.echo(printable(start + piece), nl=False)
        start = ""
    typer.echo(printable(start))


def _write_lines(results: Iterator[tuple["Prompt", "Continuation"]], out: Path) -> None:
    """Each line is flushed, so an interrupted command keeps what it has done."""
    with contextlib.ExitStack() as stack:
        if str(out) != "-":
            out.parent.mkdir(parents=True, exist_ok=True)
        file = (
            sys.stdout if str(out) == "-" else stack.enter_context(out.open("w", encoding="utf-8"))
        )
        for prompt, result in results:
            line = prompt.record | {"generated": result.text, "generated_tokens": result.tokens}
            line["finish_reason"] = "stop" if result.has_stopped else "length"
            print(json.dumps(line, default=str), file=file, flush=True)
