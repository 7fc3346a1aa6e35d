"""Lets a run finish its step and save when it is asked to stop."""

import contextlib
import signal
import threading
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from moe_jax.sharding import replicated
from moe_jax.train.hosts import largest_of_all


class Stopped(BaseException):
    """A signal ended the run, after it was saved. Like Ctrl-C, this is no `Exception`."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"{signal.Signals(signal_number).name}: saved after step {step}")
        self.step, self.signal_number = step, signal_number


class StopRequests(contextlib.ExitStack):
    """Notes SIGTERM and Ctrl-C in place of acting on them, and lets all processes know."""

    def __init__(self) -> None:
        super().__init__()
        self._received = 0
        self._vote: jax.Array | None = None
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, self._note) or signal.SIG_DFL
                self.callback(signal.signal, number, before)

    def signal_number(self) -> int:
        """Any process's signal, or else 0. All call it, and wait for each other."""
        return largest_of_all(self._received)

    def pause_wanted(self, wanted_here: bool) -> bool:
        """Whether any process wants to pause, or has had a signal. All call it at each step.

        Nobody waits: the vote joins the devices' queue, and is read at the next call.
        """
        wanted_here |= bool(self._received)
        if jax.process_count() == 1:
            return wanted_here
        mesh = jax.sharding.get_mesh()
        each_device = NamedSharding(mesh, jax.P(mesh.axis_names))
        own = np.array([wanted_here])
        votes = jax.make_array_from_callback((mesh.size,), each_device, lambda index: own)
        last, self._vote = self._vote, _any(votes)
        return last is None or bool(last)

    def _note(self, number: int, frame: Any) -> None:
        self._received = number
        # A second Ctrl-C does not wait. Launchers repeat SIGTERM unasked, so that one does.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


@jax.jit
def _any(votes: jax.Array) -> jax.Array:
    return replicated(votes.any())
