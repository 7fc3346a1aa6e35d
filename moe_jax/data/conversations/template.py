"""A chat template, rendered by transformers in its sandbox."""

import re
from collections.abc import Mapping
from typing import Any

from moe_jax.data.files.records import Conversation, is_text
from moe_jax.errors import InputError, require
from moe_jax.hf.auto_tokenizer import import_transformers

RENDERING_ARGUMENTS = (
    *("messages", "conversations", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
)


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` has the "default" template, and may have one for "tool_use"."""
        import_transformers()
        # Not `apply_chat_template`, which drops the null content that DeepSeek's templates test.
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render: Any = render_jinja_template
        self.sources, self.special_tokens = sources, special_tokens
        self.words = frozenset(re.findall(r"\w+", " ".join(sources.values())))
        """A template can hardly read a field or a variable whose name is not among these."""

    def render(self, conversation: Conversation, stop: int | None = None, ask: bool = False) -> str:
        """The messages before `stop`. `ask` adds the generation prompt."""
        where, tools = conversation.where, conversation.tools
        for name in conversation.variables:
            require(
                name in self.words and name not in RENDERING_ARGUMENTS,
                f"{where}: the chat template takes no {name!r} (chat_template_kwargs); remove it",
            )
        try:
            (text,), _ = self._render(
                conversations=[conversation.messages[:stop]],
                tools=tools,
                chat_template=(tools and self.sources.get("tool_use")) or self.sources["default"],
                add_generation_prompt=ask,
                **{**self.special_tokens, **conversation.variables},
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"{where}: the chat template refuses it: {error}") from error
        require(is_text(text), f"{where}: not UTF-8 text")
        return text
