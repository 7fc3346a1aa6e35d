"""The scheduler, around a stand-in for the devices whose tokens are a checksum of the sequence."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax.models.generation import Generation, shapes
from moe_jax.models.generation.results import Answers
from moe_jax.models.generation.scheduler import Requests, Scheduler
from moe_jax.models.generation.shapes import Reader, Shapes, choose_shapes
from moe_jax.sharding import Layout
from tests.helpers import tiny_model

VOCAB = 40


def next_token(sequence, key):
    return zlib.crc32(np.int32([*sequence, key]).tobytes()) % VOCAB


def alone(prompt, key, limit):
    """Token 0 stops it."""
    new = []
    while len(new) < limit and 0 not in new:
        new.append(next_token([*prompt, *new], key))
    return new


class StandIn:
    """A row is its tokens so far. It counts the work that devices would do."""

    is_stop = np.arange(VOCAB) == 0

    def __init__(self, lanes):
        self.lanes, self.read, self.padded_reading, self.widths = lanes, [], 0, []
        self.compiled = set()

    def blank(self, count, capacity):
        return [None] * count

    def prefill(self, prompts, chunk, capacity):
        self.read += [tuple(prompt) for prompt in prompts if len(prompt)]
        self.padded_reading += len(prompts) * chunk * -(-max(map(len, prompts)) // chunk)
        return [list(prompt) for prompt in prompts], None

    def admit(self, rows, ready, source):
        copies = self.keep(ready, source)
        return [x if i < 0 else list(y) for i, x, y in zip(source.flat, rows, copies, strict=True)]

    def keep(self, rows, kept):
        each = len(rows) // self.lanes
        return [rows[lane * each + i] for (lane, _), i in np.ndenumerate(kept)]

    def decode(self, rows, progress, room, steps, endings):
        self.compiled.add(len(rows) // self.lanes)
        tokens, counts = np.zeros((len(rows), room), int), np.zeros(len(rows), int)
        limit, at_first = progress.limit.copy(), np.sum(progress.drawn < progress.limit)
        for step in range(steps):
            active = np.flatnonzero(progress.drawn + counts < limit)
            if len(active) <= max(at_first - endings, 0):
                break
            self.widths.append(len(rows))
            for row in active:
                rows[row].append(token := next_token(rows[row], progress.key_data[row]))
                tokens[row, step], counts[row] = token, counts[row] + 1
                limit[row] = limit[row] if token else progress.drawn[row] + counts[row]
        return rows, (Generation(tokens, -tokens, counts), limit)


def schedule(prompts, limits, sizes):
    prompts, limits = list(map(np.int32, prompts)), np.broadcast_to(limits, len(prompts))
    devices, answers = StandIn(sizes.lanes), Answers(None, prompts, limits.max(), False)
    list(
        Scheduler(devices, Requests(prompts, limits, np.arange(len(limits))), sizes, answers).run()
    )
    return devices, answers.so_far


def shapes_for(lengths, new, count=None, batch_size=None):
    limits = np.full(count or len(lengths), new)
    return choose_shapes(tiny_model(), Layout(), np.array(lengths), limits, batch_size, 512)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(shapes, "_chosen", type(shapes._chosen)(list))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 2), st.integers(0, 70)), min_size=1),
    st.integers(1, 3),
    st.integers(1, 6),
)
def test_each_answer_is_that_of_its_prompt_alone(requests, lanes, rows):
    prompts = [[token] * length for length, token, _ in requests] + [[5]]
    limits = [limit for *_, limit in requests] + [3]
    narrower = tuple(count for count in (4, 2, 1) if count < rows)
    sizes = Shapes(lanes, rows, 99, (Reader(5, 1, 8), Reader(0, 3, 2)), narrower)
    devices, output = schedule(prompts, limits, sizes)
    for i, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        expected = alone(prompt, i, limit)
        assert output.lengths[i] == len(expected)
        assert output.tokens[i].tolist() == expected + [0] * (max(limits) - len(expected))
    assert devices.compiled == {rows, *narrower}
    assert len(devices.read) < len(set(devices.read)) + lanes


@pytest.mark.parametrize("lanes", [1, 4])
def test_rows_stay_busy_and_the_last_few_are_decoded_in_a_narrow_batch(lanes):
    prompts = [[i // 8 + 1] for i in range(256)]
    devices, output = schedule(prompts, 200, Shapes(lanes, 16, 256, (Reader(0, 2, 16),), (8, 4, 2)))
    assert len(devices.read) == 32
    assert (devices.widths[0], devices.widths[-1]) == (16 * lanes, 2 * lanes)
    assert sum(devices.widths) < (1.1 if lanes == 1 else 1.4) * output.lengths.sum()


def test_short_prompts_do_not_pay_for_a_long_one():
    lengths = [3000, *range(10, 73)]
    devices, _ = schedule([[1] * n for n in lengths], 1, shapes_for(lengths, 1))
    assert devices.padded_reading < 1.5 * sum(lengths)


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=9), st.integers(1, 3000), st.randoms())
def test_lengths_within_a_factor_of_two_keep_their_shapes(lengths, new, random):
    shapes._chosen.clear()
    first = shapes_for(lengths, new)
    *others, other_new = (random.randint(-(-n // 2), 2 * n) for n in (*lengths, new))
    assert shapes_for(others, other_new) == first
    assert max(others) + other_new <= first.capacity <= max(2.5 * (max(lengths) + new + 32), 256)


def test_a_cache_that_memory_cannot_hold_gets_fewer_rows_and_no_spare_room(monkeypatch):
    row = 3 * 2 * 2 * 8 * 4 * 1024  # Layers, keys and values, heads, their width, bytes, tokens.
    monkeypatch.setattr(shapes, "free_bytes", lambda _: 20 * row)
    assert shapes_for([500], 500, count=64)[1:3] == (8, 1024)
    assert shapes_for([500], 500, count=64, batch_size=12)[1:3] == (12, 1024)
