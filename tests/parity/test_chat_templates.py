"""Every chat template that trl ships, against what transformers renders with it."""

import importlib.util
import json
import random
import re
from pathlib import Path

import pytest
import transformers

from moe_jax.data.files.records import SkippedData, parse_record
from moe_jax.data.tokenizing.tokenizer import load_tokenizer
from moe_jax.errors import InputError
from tests.datasets.common import (
    assistant,
    call,
    character_tokenizer,
    random_record,
    samples_of,
    tool,
    tool_result,
    user,
)

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {file.stem: file.read_text("utf-8") for file in sorted(FOLDER.glob("*.jinja"))}
SPECIAL = re.compile(
    r"<\|[^\s<>|]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]+\]"
    r"|</?(?:s|think|assistant)>|<(?:start|end)_of_\w+>"
)
WORDS = re.compile(r"(?:said|heard)\d+x")
PLAIN = [user("heard0x"), assistant("said1x")]
CALL = assistant(None, tool_calls=[call({"city": "said2x"}, "said3x")])
CONVERSATIONS = {
    "plain": {"messages": PLAIN},
    "multi-turn": {"messages": [*PLAIN, user("heard2x"), assistant("said3x")]},
    "system": {"messages": [{"role": "system", "content": "heard9x"}, *PLAIN]},
    "reasoning": {
        "messages": [
            *(user("heard0x"), assistant("said1x", reasoning_content="said2x")),
            *(user("heard3x"), assistant("said4x", reasoning_content="said5x")),
        ]
    },
    "call": {"messages": [PLAIN[0], CALL, tool_result("heard4x"), PLAIN[1]]},
    "tools": {
        "messages": [PLAIN[0], CALL, tool_result("heard4x"), PLAIN[1]],
        "tools": [tool("heard5x", "heard6x")],
    },
}


@pytest.fixture(scope="module", params=TEMPLATES)
def pair(request, tmp_path_factory):
    """Our tokenizer, and transformers'."""
    source = TEMPLATES[request.param]
    special = sorted({*SPECIAL.findall(source)})
    letters = "".join(sorted({*source} - {*map(chr, range(128))}))
    folder = tmp_path_factory.mktemp("tokenizer")
    character_tokenizer(folder, source, special, letters, bos_token="<|bos|>")
    return load_tokenizer(str(folder)), transformers.AutoTokenizer.from_pretrained(folder)


def spelt(messages, content, as_text, in_parts):
    def spell(message):
        if "tool_calls" in message:
            function = message["tool_calls"][0]["function"]
            own = json.dumps(function["arguments"]) if as_text else function["arguments"]
            return message | {"content": content, "tool_calls": [call(own, function["name"])]}
        parts = [{"type": "text", "text": message["content"]}]
        return message | {"content": parts} if in_parts else message

    return list(map(spell, messages))


def their_turns(theirs, record):
    """For each answer the prompt and the rendering, in the first spelling that loses nothing."""
    for how in ((c, t, p) for p in (False, True) for t in (False, True) for c in (None, "")):
        messages, turns = spelt(record["messages"], *how), []
        for index in (i for i, m in enumerate(messages) if m["role"] == "assistant"):
            try:
                asked, answered = (
                    theirs.apply_chat_template(
                        messages[:stop], record.get("tools"), add_generation_prompt=stop == index
                    )["input_ids"]
                    for stop in (index, index + 1)
                )
            except Exception:
                break
            own = WORDS.findall(json.dumps([messages[index - 1 : index + 1], record.get("tools")]))
            due = {*own, *WORDS.findall(json.dumps(messages[0]))}
            if not due <= {*WORDS.findall(theirs.decode(asked) + theirs.decode(answered))}:
                break
            turns.append((asked, answered))
        else:
            return turns
    return None


def shared(a, b):
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(map(len, (a, b)))
    )


def spans(samples):
    """Each run of targets, after all that precedes it."""
    for ids, is_target in samples:
        for run in re.finditer(b"\x01+", is_target.tobytes()):
            yield ids[: run.start()].tolist(), ids[run.start() : run.end()].tolist()


@pytest.mark.parametrize("kind", CONVERSATIONS)
def test_the_ids_are_transformers_and_the_targets_what_the_model_would_generate(pair, kind):
    (ours, theirs), record = pair, CONVERSATIONS[kind]
    turns = their_turns(theirs, record)
    try:
        samples = ours.encode_conversation(parse_record("line 1", record, "text", SkippedData()))
    except InputError as error:
        assert turns is None, error
        assert re.match("line 1: the chat template (does not write all of|refuses it)", str(error))
        return
    text = "".join(ours.decode(answer) for _, answer in spans(samples))
    said = [word for word in WORDS.findall(json.dumps(record)) if "said" in word]
    assert {*WORDS.findall(text)} == {*said}
    if turns is None:  # DeepSeek's templates need the null content that transformers drops.
        assert "content'] is none" in theirs.chat_template
        return

    for (context, answer), (asked, answered) in zip(spans(samples), turns, strict=True):
        if (start := shared(asked, answered)) < len(context):  # The answer rewrites its history.
            assert context == asked[: len(context)]
            assert not WORDS.search(ours.decode(asked[len(context) :]))
            start = ours.decode(answered).rindex(ours.decode(context[-3:] + answer[:-1]))
            start = len(ours.encode([ours.decode(answered)[:start]])[0]) + 3
        else:
            assert context == asked[:start]
        *body, stop = answer
        rest = answered[start:]
        assert body == rest[: len(body)]
        assert stop in ours.added_tokens
        # Only where the template writes no end does end-of-text or the next turn's token follow.
        assert rest[len(body) :][:1] in ([stop], [])
        # Some end every rendering with end-of-text, and some with the generation prompt.
        left = ours.decode(rest[len(answer) :])
        assert left.strip() in ("", "<|eot|>") or ours.decode(asked).endswith(left)


def test_no_text_of_a_record_is_lost_without_a_refusal(pair):
    rng = random.Random(pair[1].chat_template)
    for record in (random_record(rng) for _ in range(3)):
        try:
            text = "".join(samples_of(pair[0], record))
        except InputError:
            continue
        words = {*WORDS.findall(json.dumps(record))}
        trained = WORDS.findall("".join(re.findall("(?s)⟦.*?⟧", text)))
        assert {*WORDS.findall(text)} == words
        assert {*trained} == {word for word in words if "said" in word}
