import random
import signal
import time
from operator import itemgetter

from tests.survival.processes import finished, running, saved_steps, size_of, wait_for
from tests.train.common import assert_same_run, metrics


def saved(out):
    return max(saved_steps(out), default=0)


def drafts(out):
    """Each half-written checkpoint, with what tells it from an earlier one of the same name."""
    found = set()
    for path in out.glob("checkpoints/*.*"):
        try:
            found.add((path.name, path.stat().st_ctime_ns))
        except FileNotFoundError:
            continue
    return found


def kill_at(moment, chance, out, process):
    """Waits for a phase of the run, and then for a random time."""
    before, stale, starts = saved(out), drafts(out), len(list(out.glob("tensorboard/*")))

    def is_training():
        return len(list(out.glob("tensorboard/*"))) > starts

    def has_stepped():
        lines = (out / "metrics.jsonl").read_bytes().count(b"\n") if is_training() else 0
        return lines > before

    has_come, longest_wait = {
        "first moments": (lambda: size_of(out / "run.json"), 0.001),
        "starting": (lambda: True, 2.0),
        "stepping": (has_stepped, 0.02),
        "saving": (lambda: is_training() and drafts(out) - stale, 0.1),
        "removing an old checkpoint": (lambda: saved(out) > before, 0.01),
    }[moment]
    wait_for(lambda: has_come() or not process.is_alive())
    time.sleep(chance.uniform(0, longest_wait))
    process.kill()
    process.join()
    return bool(drafts(out) - stale)


def test_twenty_kills_change_no_bit(scratch, command, unbroken, tmp_path):
    chance, out, in_a_save = random.Random(0), tmp_path / "run", 0
    moments = [*["starting", "stepping"] * 4, *["saving"] * 6, *["removing an old checkpoint"] * 5]
    for moment in ["first moments", *chance.sample(moments, len(moments))]:
        with running(scratch, *command, out) as process:
            in_a_save += kill_at(moment, chance, out, process)
        assert process.exitcode == -signal.SIGKILL, (scratch / "said.txt").read_text()
    resumed_after = saved(out)
    print(f"{in_a_save} kills left a half-written checkpoint; the last was at {resumed_after}")
    assert in_a_save >= 3
    assert resumed_after >= 50  # Each kill after a save has let the run gain ten steps.

    code, said = finished(scratch, *command, out)
    assert (code, f"resuming after step {resumed_after}" in said) == (0, True), said
    assert_same_run(out, unbroken)
    assert [line["step"] for line in metrics(out, "timing.jsonl")] == list(range(1, 151))
    best = min((line for line in metrics(out) if "eval_loss" in line), key=itemgetter("eval_loss"))
    kept = {path.name for path in (out / "checkpoints").iterdir()}
    assert kept == {"140", "150", str(best["step"])}
