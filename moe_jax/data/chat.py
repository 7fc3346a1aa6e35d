"""A tokenizer's chat template, and where the assistant speaks in what it renders."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
import numpy as np
from jaxtyping import Bool, Int
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moe_jax.data.records import Conversation, is_text
from moe_jax.errors import InputError, require


class Turn(NamedTuple):
    """Where an assistant's message stands in a rendered conversation, in characters."""

    start: int
    """Where the model would be asked to speak."""
    content_end: int
    end: int | None
    """Unless the template writes a last turn differently from the others."""
    limit: int
    """Where the next message's content starts."""


class ChatTemplate:
    """Renders as transformers does, in a sandbox."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` has the "default" template, and may have one for "tool_use"."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **how: json.dumps(
            x, **{"ensure_ascii": False, **how}
        )
        names = {
            "raise_exception": _refuse,
            "strftime_now": datetime.now().strftime,
            **special_tokens,
        }
        self.templates = {}
        for name in {"default", "tool_use"} & {*sources}:
            # transformers' tags for the assistant's text render nothing of their own.
            source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", sources[name])
            source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
            try:
                self.templates[name] = environment.from_string(source, names)
            except jinja2.TemplateError as error:
                raise InputError(f"the chat template cannot be read: {error}") from error

    def render(self, conversation: Conversation, *, invite_answer: bool = False) -> str:
        where, messages, tools = conversation
        template = (tools and self.templates.get("tool_use")) or self.templates["default"]
        try:
            text = template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=invite_answer
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"{where}: the chat template refuses it: {error}") from error
        require(is_text(text), f"{where}: not UTF-8 text")
        return text

    def assistant_turns(self, conversation: Conversation, text: str) -> Iterator[Turn]:
        """Finds them in `text`, the rendering, by what cutting or marking the messages changes."""
        messages = conversation.messages

        def probe(messages: list[dict[str, Any]], invite_answer: bool = False) -> str | None:
            try:
                return self.render(
                    conversation._replace(messages=messages), invite_answer=invite_answer
                )
            except InputError:
                return None

        def place_of(index: int, marked: str) -> int | None:
            changed = messages[index] | {"content": marked.format(messages[index]["content"])}
            other = probe([*messages[:index], changed, *messages[index + 1 :]])
            return None if other in (None, text) else _shared_start(text, other or "")

        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            asked = probe(messages[:index], invite_answer=True) or "\0"
            start = _shared_start(text, asked)
            if start < len(asked):
                start = place_of(index, "\0{}") or start
            limit = place_of(index + 1, "\0{}") if messages[index + 1 :] else None
            limit = limit if limit and limit > start else len(text)
            answered = (probe(messages[: index + 1]) or "\0").rstrip()
            end = min(len(answered), limit) if text.startswith(answered) else None
            yield Turn(start, min(max(place_of(index, "{}\0") or 0, start), limit), end, limit)


def spoken_tokens(
    turns: Iterable[Turn],
    starts: Int[np.ndarray, " tokens"],
    ends: Int[np.ndarray, " tokens"],
    is_stop: Bool[np.ndarray, " tokens"],
    is_special: Bool[np.ndarray, " tokens"],
) -> Bool[np.ndarray, " tokens"]:
    """Those that lie in `turns`, given the characters at which each token starts and ends.

    A turn runs to the token that would stop generation, or else to the next special one.
    """
    spoken = np.zeros(len(starts), bool)
    for turn in turns:
        end, in_reach = turn.end or turn.content_end, starts < turn.limit
        stops = np.flatnonzero(is_stop & (starts >= turn.content_end) & in_reach)
        others = np.flatnonzero(is_special & (ends >= max(end, turn.start + 1)) & in_reach)
        last = [*stops[:1], *others[:1], np.searchsorted(starts, end) - 1][0]
        spoken[np.searchsorted(ends, turn.start, "right") : last + 1] = True
    return spoken


def _shared_start(a: str, b: str) -> int:
    length = min(len(a), len(b))
    first, second = (np.frombuffer(text[:length].encode("utf-32-le"), "<u4") for text in (a, b))
    return int(np.append(first != second, True).argmax())


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
