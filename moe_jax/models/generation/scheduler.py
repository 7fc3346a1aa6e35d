"""Continuous batching: which prompts are read when, and which row each answer is decoded in."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from moe_jax.kernels.common import ceil_div
from moe_jax.models.generation.programs import Programs, Progress
from moe_jax.models.generation.results import Answers
from moe_jax.models.generation.shapes import Reader, Shapes
from moe_jax.sharding import replicated

TURN = 32
"""The most steps that devices take before the host sees their tokens."""
ROWS_PER_ENDING = 32
"""A large batch goes on until one row in so many has ended, to be interrupted less often."""
FREE = -1

Samples = list[int]
"""The requests that have one prompt."""


class Requests(NamedTuple):
    prompts: list[Int[np.ndarray, " length"]]
    limits: Int[np.ndarray, " requests"]
    key_data: Any

    def by_prompt(self) -> list[Samples]:
        """Those that want any token, with the longest prompts first."""
        found = collections.defaultdict(list)
        for request in np.flatnonzero(self.limits).tolist():
            found[self.prompts[request].tobytes()].append(request)
        return sorted(found.values(), key=lambda samples: -len(self.prompts[samples[0]]))


class Scheduler:
    """Prompts are read ahead in groups, and copied into the decoded rows as those become free."""

    def __init__(
        self, programs: Programs, requests: Requests, shapes: Shapes, answers: Answers
    ) -> None:
        self.programs, self.requests, self.shapes = programs, requests, shapes
        self.answers, self.unread = answers, collections.deque(_groups(requests, shapes))
        self.rows: Any = None
        self.held = np.full((shapes.lanes, shapes.rows), FREE)
        """The request in each row."""
        self.ready: Any = None
        self.waiting: list[list[tuple[int, int]]] = [[] for _ in range(shapes.lanes)]
        """By lane: each request whose prompt has been read, and its row in `ready`."""
        limits = requests.limits[requests.limits > 0]
        end_together = np.ptp(limits) == 0 and len(limits) <= self.held.size
        self.narrower = [] if end_together and not programs.is_stop.any() else [*shapes.narrower]

    def run(self, steps: int = TURN) -> Iterator[None]:
        """Pauses after each turn of at most so many steps."""
        while True:
            self._fill()
            # Even a width that this call skips is compiled, or a later call might have to.
            narrows = self._can_narrow()
            if self._decode(0 if narrows else steps):
                yield
            if narrows:
                self._narrow()
            elif not (self.unread or any(self.waiting) or self.narrower or self._busiest_lane()):
                return

    def _fill(self) -> None:
        while (self.held == FREE).any() and (any(self.waiting) or self.unread):
            if not any(self.waiting):
                self._read(*self.unread.popleft())
            source = np.full_like(self.held, FREE)
            for lane, row in np.argwhere(self.held == FREE):
                if self.waiting[lane]:
                    self.held[lane, row], source[lane, row] = self.waiting[lane].pop(0)
            if (source == FREE).all():  # Only other lanes' requests wait.
                return
            self._admit(source)

    def _admit(self, source: Int[np.ndarray, "lanes rows"]) -> None:
        shapes, is_first = self.shapes, self.rows is None
        is_in_place = np.all((source == np.arange(shapes.rows)) | (source == FREE))
        is_whole = [reader.rows for reader in shapes.readers] == [shapes.rows]
        if is_first and is_whole and is_in_place and not any(self.waiting):
            self.rows = self.ready  # The group that was read is the batch, so none is copied.
        else:
            rows = self.programs.blank(source.size, shapes.capacity) if is_first else self.rows
            self.rows = self.programs.admit(rows, self.ready, source)
        if not any(self.waiting):
            self.ready = None

    def _read(self, reader: Reader, by_lane: list[list[Samples]]) -> None:
        places = [group + [[]] * (reader.rows - len(group)) for group in by_lane]
        flat = list(itertools.chain(*places))
        prompts: list[Any] = [
            self.requests.prompts[samples[0]] if samples else [] for samples in flat
        ]
        self.ready, chosen = self.programs.prefill(prompts, reader.chunk, self.shapes.capacity)
        chosen = _on_host(chosen)
        for place, samples in enumerate(flat):
            lane, row = divmod(place, reader.rows)
            for request in samples:
                self.waiting[lane].append((request, row))
                self.answers.add_prompt(request, chosen, place)

    def _decode(self, steps: int) -> bool:
        """Whether any token came."""
        held, lengths = self.held.reshape(-1), self.answers.so_far.lengths
        limits = self.requests.limits[held] * (held != FREE)
        progress = Progress(self.requests.key_data[held], lengths[held], limits)
        endings = ceil_div(len(held), ROWS_PER_ENDING)
        self.rows, results = self.programs.decode(self.rows, progress, TURN, steps, endings)
        new, limits = _on_host(results)
        for row in np.flatnonzero(new.lengths).tolist():
            self.answers.add_tokens(held[row], new, row)
        self.held = np.where(lengths[held] < limits, held, FREE).reshape(self.held.shape)
        return new.lengths.any()

    def _can_narrow(self) -> bool:
        is_last = self.narrower and not (self.unread or any(self.waiting))
        return bool(is_last) and self._busiest_lane() <= self.narrower[0]

    def _busiest_lane(self) -> int:
        return (self.held != FREE).sum(1).max()

    def _narrow(self) -> None:
        kept = np.argsort(self.held == FREE, axis=1, stable=True)[:, : self.narrower.pop(0)]
        self.rows = self.programs.keep(self.rows, kept)
        self.held = np.take_along_axis(self.held, kept, axis=1)


def _groups(requests: Requests, shapes: Shapes) -> Iterator[tuple[Reader, list[list[Samples]]]]:
    """The prompts that each lane reads together, in turn. They have similar lengths."""
    by_prompt = requests.by_prompt()
    share = ceil_div(sum(map(len, by_prompt)), shapes.lanes)
    dealt: dict[Reader, Any] = {x: [[] for _ in range(shapes.lanes)] for x in shapes.readers}
    loads = np.zeros(shapes.lanes, int)
    for samples in by_prompt:
        reader = next(x for x in shapes.readers if len(requests.prompts[samples[0]]) > x.above)
        while samples:  # Rows never change lanes, so lanes that share a prompt each read it.
            room = share - loads[lane := loads.argmin()]
            own, samples = samples[:room], samples[room:]
            dealt[reader][lane].append(own)
            loads[lane] += len(own)
    for reader, by_lane in dealt.items():
        for start in range(0, max(map(len, by_lane)), reader.rows):
            yield reader, [own[start : start + reader.rows] for own in by_lane]


def _on_host(tree: Any) -> Any:
    return jax.device_get(replicated(tree) if jax.process_count() > 1 else tree)
