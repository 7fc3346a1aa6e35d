"""A tokenizer's chat template, and where the assistant speaks in what it renders."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moe_jax.errors import InputError, require
from moe_jax.train.texts import Conversation, is_text


class ChatTemplate:
    """Renders as transformers does, in a sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **how: json.dumps(
            x, **{"ensure_ascii": False, **how}
        )
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        # transformers' tags for the assistant's text render nothing of their own.
        source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
        try:
            self.template = environment.from_string(source, {**helpers, **special_tokens})
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template cannot be read: {error}") from error

    def render(self, conversation: Conversation, *, invite_answer: bool = False) -> str:
        where, messages, tools = conversation
        try:
            text = self.template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=invite_answer
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"{where}: the chat template refuses it: {error}") from error
        require(is_text(text), f"{where}: not UTF-8 text")
        return text

    def assistant_spans(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        """In `text`, the rendering: from where the model would be asked, to its turn's end."""
        messages, spans = conversation.messages, []

        def render(messages: list[dict[str, Any]], invite_answer: bool = False) -> str:
            return self.render(
                conversation._replace(messages=messages), invite_answer=invite_answer
            )

        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            asked = render(messages[:turn], True) if turn else "\0"
            answered = render(messages[: turn + 1]).rstrip()
            start, stop = len(asked), len(answered)
            if not (text.startswith(asked) and text.startswith(answered)):
                # Some templates write a last turn differently. Find what this one changes.
                other = render(
                    [
                        *messages[:turn],
                        {"role": "assistant", "content": "\0"},
                        *messages[turn + 1 :],
                    ]
                )
                same_start = _shared_start(text, other)
                start = start if text.startswith(asked) else same_start
                stop = len(text) - _shared_start(text[same_start:][::-1], other[::-1])
            spans.append((start, stop))
        return spans


def _shared_start(a: str, b: str) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
