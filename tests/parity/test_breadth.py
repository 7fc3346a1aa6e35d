"""The breadth benchmark's verdicts, on a clock that only its calls move."""

import types
from functools import partial

import pytest

from benchmarks.breadth import measure
from benchmarks.breadth.__main__ import CASES, faults_of, is_wanted, run
from benchmarks.breadth.case import Case, Trial


@pytest.fixture
def case(monkeypatch):
    now = [0.0]
    clock = types.SimpleNamespace(perf_counter=lambda: now[0], sleep=lambda _: None)
    monkeypatch.setattr(measure, "time", clock)
    monkeypatch.setattr("gc.collect", lambda: None)

    def call(seconds, result):
        now[0] += seconds
        return result

    def make(ours, *peers, power=1, result=1.0, **options):
        def trial(scale):
            others = {str(x): partial(call, x * scale, result) for x in peers}
            return Trial(partial(call, ours * scale**power, 1.0), others, scale, f"{scale} rows")

        return Case(lambda _: trial, is_process=True, **options)

    return make


def test_the_worst_line_comes_first_and_each_fault_is_named(case):
    cases = {
        "ahead": case(1, 3, 2),
        "behind_one_setting": case(2, 9, 1),
        "quadratic": case(1, 90, power=2),
        "under_its_limit": case(5, 4, is_limit=True),
        "other_work": case(1, 2, result=1.5),
        "without_a_peer": case(1),
    }
    lines, failed = run(cases, 0)
    assert [(x.name, x.margin) for x in lines] == [
        ("quadratic", 0.1),
        ("behind_one_setting", 0.5),
        ("under_its_limit", 0.8),
        ("ahead", 1),
    ]
    assert lines[-1].speeds == (2, 2)
    assert list(faults_of(lines, failed).values()) == [
        ["other_work", "without_a_peer"],
        ["behind_one_setting"],
        ["quadratic"],
    ]


def test_eight_seeds_in_a_row_run_every_line():
    assert all(any(is_wanted(*x, seed, None) for seed in range(5, 13)) for x in CASES.items())


def test_a_real_line_agrees_with_transformers_at_shapes_that_follow_the_seed(monkeypatch):
    monkeypatch.setattr(measure, "MOST_ROUNDS", 0)
    (first,), (other,) = (run(CASES, seed, "function/route")[0] for seed in (0, 1))
    assert first.shapes != other.shapes
    assert {first.dtype, other.dtype} == {"float32", "bfloat16"}
