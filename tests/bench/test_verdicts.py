import json
import os
import threading
from contextlib import closing
from functools import partial

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_jax.bench.problems import SparseAttention
from moe_jax.cli.progress import Progress
from moe_jax.kernels import verdicts
from moe_jax.kernels.verdicts import Finding, Verdict, judge, keep, verdict_folder, verdict_for
from moe_jax.plan.figures import on_absent_chips
from moe_jax.train import hosts
from moe_jax.train.chips import CHIPS
from moe_jax.train.config.load import load_config
from moe_jax.train.run_folder import RunFolder

KIND = "NVIDIA H100 80GB HBM3"


def ok(name, seconds, case="wide"):
    return Finding("experts", name, case, "ok", seconds)


def failed(name, case="wide"):
    return Finding("experts", name, case, "failed")


def in_a_new_process(kind=KIND):
    verdicts._read.cache_clear()
    return verdict_for("experts", kind)


def test_the_fastest_that_never_failed_comes_first():
    for finding in (
        *(ok("xla", 9.0), ok("tokamax", 2.0), ok("gpu", 3.0), ok("megablox", 1.0)),
        *(ok("tokamax", 0.4, "narrow"), ok("gpu", 0.1, "narrow"), failed("megablox", "narrow")),
        Finding("experts", "cudnn", "wide", "unsupported"),
    ):
        keep(KIND, finding)
    assert in_a_new_process() == Verdict(("gpu", "tokamax", "xla"), ("megablox",))
    assert verdict_for("indexer", KIND) == in_a_new_process("NVIDIA H200") == Verdict()
    keep(KIND, ok("megablox", 0.05, "narrow"))
    assert in_a_new_process() == Verdict(("megablox", "gpu", "tokamax", "xla"))


@given(st.permutations([ok("a", 1.0), ok("b", 2.0), ok("c", 2.0), ok("c", 0.1, "x"), failed("d")]))
def test_neither_order_nor_a_case_without_a_rival_decides(findings):
    assert judge("experts", findings) == Verdict(("a", "b", "c"), ("d",))


def test_other_versions_or_other_kernels_have_another_verdict(tmp_path, monkeypatch):
    fingerprint = verdicts._fingerprint.__wrapped__
    (tmp_path / "experts").mkdir()
    seen = []
    for source in ("tile = 128", "tile = 256"):
        (tmp_path / "experts" / "gpu.py").write_text(source)
        seen.append(fingerprint(tmp_path))
    for package in ("jax", "jaxlib", "jax-cuda13-plugin", "libtpu", "tokamax"):
        monkeypatch.setattr(verdicts.metadata, "version", lambda x, new=package: str(x == new))
        seen.append(fingerprint(tmp_path))
    assert len(set(seen)) == 7
    assert verdict_folder(KIND).name.endswith(verdicts._fingerprint())


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\0", b"[]", b"null", b'{"operation": "exp', b"[" * 100_000]
    + [
        json.dumps(ok("gpu", 1.0)._asdict() | change).encode()
        for change in (
            *({"seconds": x} for x in ("1", 0, -1, None, float("nan"))),
            *({"status": "oj"}, {"implementation": "gpv"}, {"case": 3}, {"extra": 1}),
        )
    ],
    ids=lambda damage: repr(damage[-30:]),
)
def test_damage_costs_one_finding(damage):
    keep(KIND, ok("gpu", 1.0))
    (path,) = verdict_folder(KIND).iterdir()
    keep(KIND, ok("xla", 2.0))
    path.write_bytes(damage)
    assert in_a_new_process() == Verdict(("xla",))
    keep(KIND, ok("gpu", 1.0))
    assert in_a_new_process() == Verdict(("gpu", "xla"))


def test_writers_at_once_lose_nothing():
    def write(writer):
        for i in range(20):
            keep(KIND, ok("shared", 1.0 + i))
            keep(KIND, ok(f"own{writer}", 1.0 + i))

    threads = [threading.Thread(target=write, args=(writer,)) for writer in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(in_a_new_process().passed) == {"shared", "own0", "own1", "own2", "own3"}
    assert len(os.listdir(verdict_folder(KIND))) == 5


def test_without_a_cache_the_verdict_holds_for_this_process(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    keep(KIND, failed("gpu"))
    assert verdict_for("experts", KIND) == Verdict(failed=("gpu",))
    assert "this process only" in caplog.text


def test_hosts_go_by_their_pooled_findings(monkeypatch):
    for finding in (ok("gpu", 1.0), ok("tokamax", 2.0), ok("xla", 3.0)):
        keep("cpu", finding)
    other = json.dumps([failed("gpu"), ok("tokamax", 9.0), ok("xla", 3.0)])
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(verdicts, "_agreed", [])
    monkeypatch.setattr(hosts, "_texts_of_all", lambda own: [own, other])
    assert verdict_for("experts", "cpu") == Verdict()
    hosts.agree_on_kernels()
    assert verdict_for("experts", "cpu") == Verdict(("tokamax", "xla"), ("gpu",))


def test_a_step_uses_what_passed_and_train_says_so(tmp_path, capsys):
    """V4's sparse attention takes its kernel without being told a name."""
    chip, problem = CHIPS["v5p"], SparseAttention(8, 8, width=128, window=4, entries=8, top_k=2)
    operands, config = problem.operands("float32"), load_config(None)[0]

    def train():
        jax.clear_caches()
        with closing(Progress(config, RunFolder(tmp_path))) as progress:
            with on_absent_chips(chip, {"data": 1}):
                jax.eval_shape(partial(problem.call, None), *operands)
            progress.update({"step": 1, "loss": 1.0})
        return capsys.readouterr().out

    assert "kernels for sparse_attention: xla" in train()
    keep(chip.device_kind, Finding("sparse_attention", "tpu", "sparse-flash", "ok", 1.0))
    assert "kernels for sparse_attention: tpu" in train()
    keep(chip.device_kind, Finding("sparse_attention", "tpu", "sparse-heavy", "failed"))
    assert "kernels for sparse_attention: xla" in train()
