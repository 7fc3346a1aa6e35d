"""The ways to hand one conversation to a template, and marks that show what it writes of it.

Templates disagree on a tool call's schema and on missing content, and most drop what they do not
expect without a word.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from moe_jax.data.files.records import REASONING, Conversation, Message

MARK = "7305918264"
"""Digits, which no escaping and no change of case alters."""
TAG = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\])")
"""Such as `</think>`, at which templates take a text apart."""
IDENTIFIERS = ("id", "type", "index")
ABSENT = object()


class Dialect(NamedTuple):
    no_content: Any
    """The content of a message that has none."""
    arguments_as_text: bool
    nested_calls: bool
    content_in_parts: bool

    def apply(self, conversation: Conversation) -> Conversation:
        return conversation._replace(messages=list(map(self._message, conversation.messages)))

    def _message(self, message: Message) -> Message:
        message = dict(message)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(self._call, calls))
        if _lacks_content(message):
            message.pop("content", None)
            message |= {} if self.no_content is ABSENT else {"content": self.no_content}
        if self.content_in_parts and isinstance(text := message.get("content"), str):
            message["content"] = [{"type": "text", "text": text}]
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function, arguments = _function(call), _arguments(call)
        if isinstance(arguments, dict):
            given = function["arguments"]
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            function = function | {"arguments": text if self.arguments_as_text else arguments}
        if self.nested_calls:
            return {"type": "function"} | call | {"function": function}
        return call | {"function": function} if _is_nested(call) else function

    def garbles(self, conversation: Conversation, text: str) -> bool:
        """Whether its rendering has Python's spelling of a value, or JSON encoded twice."""
        given = self.apply(conversation).messages
        wrong = [repr(m["content"]) for m in given if isinstance(m.get("content"), list)]
        for call in (call for message in given for call in message.get("tool_calls", [])):
            if isinstance(_arguments(call), dict) and _arguments(call):
                value = _function(call)["arguments"]
                is_text = isinstance(value, str)
                wrong.append(json.dumps(value, ensure_ascii=False) if is_text else repr(value))
        return any(converted in text for converted in wrong)


def dialects(conversation: Conversation) -> Iterator[Dialect]:
    """Those that differ for this conversation, the one nearest to the record first."""
    calls = [call for message in conversation.messages for call in message.get("tool_calls", [])]
    lacking = [message for message in conversation.messages if _lacks_content(message)]
    blanks = ["", ABSENT, None] if any("content" in m for m in lacking) else [ABSENT, "", None]
    for in_parts, nested, as_text, blank in itertools.product(
        (False, True),
        (False, True)[: 1 + any("type" not in call or not _is_nested(call) for call in calls)],
        (False, True)[: 1 + bool(calls)],
        blanks[: 3 if lacking else 1],
    ):
        yield Dialect(blank, as_text, nested, in_parts)


class Field(NamedTuple):
    name: str
    message: int | None
    """Its index, unless the field is the record's own."""
    marks: list[str]


def mark_fields(conversation: Conversation) -> tuple[Conversation, list[Field]]:
    """A copy in which each text is enclosed in marks of its own, for a rendering to be searched."""
    fields, numbers = [], itertools.count()

    def marker(name: str, message: int | None = None) -> Callable[[str], str]:
        fields.append(field := Field(name, message, []))

        def enclose(text: str) -> str:
            if not (core := text.strip()):
                return text
            field.marks.extend(ends := [f"{MARK}{next(numbers):07}" for _ in range(2)])
            return text.replace(core, core.join(ends), 1)

        def mark(text: str) -> str:
            parts = TAG.split(text)
            if not "".join(parts[::2]).strip():
                return enclose(text)
            return "".join(part if i % 2 else enclose(part) for i, part in enumerate(parts))

        return mark

    messages = []
    for index, given in enumerate(conversation.messages):
        message, name = dict(given), f"the {given['role']}'s {{}} (messages[{index}])"
        if "content" in given:
            message["content"] = marker(name.format("content"), index)(given["content"])
            if index in conversation.untrained:  # Context, whose reasoning a template may hide.
                del fields[-1].marks[:-1]
        if REASONING[0] in given and index not in conversation.untrained:
            mark = marker(name.format(" or ".join(REASONING)), index)
            message |= dict.fromkeys(REASONING, mark(given[REASONING[0]]))
        if calls := given.get("tool_calls"):
            mark = marker(name.format("tool_calls"), index)
            message["tool_calls"] = [_marked_call(call, mark) for call in calls]
        messages.append(message)

    # Templates restate a tool's schema in their own words, so only its name and purpose count.
    mark = marker("tools")
    tools = [
        _marked_values(tool, mark, ("name", "description")) for tool in conversation.tools or []
    ]
    variables = dict(conversation.variables)
    if "documents" in variables:
        mark = marker("documents")
        variables["documents"] = [
            _marked_values(document, mark, ("text", "content"))
            for document in variables["documents"]
        ]
    return conversation._replace(
        messages=messages, tools=tools or None, variables=variables
    ), fields


def find_marks(text: str) -> set[str]:
    return {MARK + digits for digits in re.findall(rf"{MARK}(?=(\d{{7}}))", text)}


def _marked_call(call: dict[str, Any], mark: Callable[[str], str]) -> dict[str, Any]:
    def marked(value: Any) -> Any:
        if isinstance(value, dict):
            return {mark(key): marked(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(marked, value))
        return mark(value) if isinstance(value, str) else value

    function = _function(call)
    function = function | ({"arguments": _arguments(call)} if "arguments" in function else {})
    function = {k: value if k in IDENTIFIERS else marked(value) for k, value in function.items()}
    return call | {"function": function} if _is_nested(call) else function


def _marked_values(item: Any, mark: Callable[[str], str], keys: tuple[str, ...]) -> Any:
    if not isinstance(item, dict):
        return item
    if _is_nested(item):
        return item | {"function": _marked_values(item["function"], mark, keys)}
    return item | {key: mark(item[key]) for key in keys if isinstance(item.get(key), str)}


def _lacks_content(message: Message) -> bool:
    return "content" not in message or (not message["content"] and "tool_calls" in message)


def _is_nested(call: dict[str, Any]) -> bool:
    return isinstance(call.get("function"), dict)


def _function(call: dict[str, Any]) -> dict[str, Any]:
    return call["function"] if _is_nested(call) else call


def _arguments(call: dict[str, Any]) -> Any:
    """As an object, where they are the JSON text of one, as in OpenAI's format."""
    arguments = _function(call).get("arguments")
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else None
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments
