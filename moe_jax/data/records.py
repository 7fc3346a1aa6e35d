"""What a record of a data file means: a text, or a conversation."""

import contextlib
import json
import re
from typing import Any, NamedTuple

from moe_jax.errors import require

MAX_MESSAGES = 1024
"""Finding a conversation's targets renders it again for each answer."""


class Text(NamedTuple):
    """A document, or a piece of a long one."""

    text: str
    before: str = ""
    """The end of the piece before; empty in the first."""
    is_last: bool = True


class Conversation(NamedTuple):
    where: str
    messages: list[dict[str, Any]]
    tools: Any = None


def parse_record(where: str, record: Any, key: str) -> Text | Conversation:
    require(isinstance(record, dict), f'{where}: expected an object such as {{"{key}": "..."}}')
    # Many chat data sets carry a rendered copy in "text". A key that the user named wins.
    messages = record.get("messages" if key == "text" else key)
    if isinstance(messages, list) or (key == "text" and messages is not None):
        return Conversation(where, _messages(where, messages), _tools(where, record.get("tools")))
    require(key in record, f"{where}: no {key!r} among {list(record)}; set data.text_key")
    require(isinstance(record[key], str), f"{where}: {key!r} must be a string")
    require(is_text(record[key]), f"{where}: not UTF-8 text")
    return Text(record[key])


def _messages(where: str, messages: Any) -> list[dict[str, Any]]:
    shape = f'{where}: messages must be a list of {{"role": "...", "content": "..."}}'
    require(isinstance(messages, list) and all(isinstance(m, dict) for m in messages), shape)
    require(
        len(messages) <= MAX_MESSAGES,
        f"{where}: {len(messages):,} messages, and a conversation may have {MAX_MESSAGES:,}",
    )
    messages = [message | {"content": _content(message)} for message in messages]
    require(
        all(isinstance(m.get("role"), str) and isinstance(m["content"], str) for m in messages),
        shape,
    )
    require(
        any(message["role"] == "assistant" for message in messages),
        f"{where}: no message has the role 'assistant', so there is nothing to learn",
    )
    return messages


def _content(message: dict[str, Any]) -> Any:
    content = message.get("content")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        return "".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else None
    return "" if content is None and message.get("tool_calls") else content


def _tools(where: str, tools: Any) -> Any:
    """Data sets often store them as JSON text, since their fields differ from row to row."""
    with contextlib.suppress(ValueError, RecursionError):
        tools = json.loads(tools or "null") if isinstance(tools, str) else tools
    require(isinstance(tools, list | None), f"{where}: tools must be a list")
    return tools


def is_text(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)
