"""The page, from logs that are written here."""

import base64
import html.parser
import math
import re

import numpy as np
import pytest

from moe_jax.report import charts
from moe_jax.report.panels import SECTIONS
from moe_jax.report.runs import Series, read_runs
from moe_jax.train.config.load import load_config
from moe_jax.train.logs.jsonl import Logs
from moe_jax.train.run_folder import RunFolder
from tests.train.common import TINY, refusal, run

DENSE = "model.router=null", "model.d_dense=8"
HOSTILE = "<script>alert(1)<b>$x^$ {{7*7}} \"&amp;' 実験"


class Page(html.parser.HTMLParser):
    def __init__(self, *folders):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], []
        run("report", *folders, "--out", out := folders[0].parent / "page.html")
        self.feed(out.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if address := dict(attributes).get("src") or dict(attributes).get("href"):
            assert address.startswith("data:image/svg+xml;base64,")
            self.images.append(base64.b64decode(address.partition(",")[2]).decode())

    def handle_data(self, text):
        self.texts.append(text)


def logged_run(path, steps, *options, **figures):
    config, tokenizer = load_config(None, [*TINY, *options])
    path.mkdir(parents=True)
    RunFolder(path).write_record(config, tokenizer, "")
    with Logs(RunFolder(path), config.train, 0) as logs:
        for step in range(1, steps + 1):
            loss = math.nan if step == 2 else 6 / step
            line = {"loss": loss, "cross_entropy": loss, "skipped": step == 2} | figures
            counts = [[9, 1, 1, 1, 1, 1, 2, 0]] * 2 if config.model.router else []
            logs.write(step, line, counts, {"tokens_per_second": 1234.0})
    return path


ROUTING = {"overload": [4.5, 2], "idle_experts": [1, 2], "dropped_share": [0.1, 0.3]}


def test_runs_are_drawn_together_and_their_names_stay_text(tmp_path):
    sparse = logged_run(
        tmp_path / HOSTILE, 6, f"data.text_key={HOSTILE}", **ROUTING, indexer_loss=1, eval_loss=2.5
    )
    dense = logged_run(tmp_path / "dense", 3, *DENSE)
    with (dense / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    page = Page(sparse, dense)

    assert page.tags.isdisjoint({"script", "link", "iframe"})
    assert page.texts.count(HOSTILE) > 3
    titles = "Training loss", "Held-out loss", "Overload", "Idle experts", "Drops", "Indexer loss"
    assert {*titles, "Throughput", "Overload by layer", "Load of each expert"} <= {*page.texts}
    assert {"6 of 6", "3 of 6", "2 of 8", "2.500", "1,234", "model.d_dense"} <= {*page.texts}
    assert "MFU" not in page.texts  # No run has it.
    training, held_out = (
        [colour in image for colour in charts.COLOURS[:2]] for image in page.images[:2]
    )
    assert (training, held_out) == ([True, True], [True, False])
    for image in page.images:
        assert "alert" not in image
        assert not re.search(r'href="(?!#|data:)', image)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_that_has_barely_begun(steps, tmp_path):
    page = Page(logged_run(tmp_path / "run", steps, *DENSE))
    assert f"{steps} of 6" in page.texts
    assert len(page.images) == 2 * steps
    assert "Routing" not in page.texts


def test_the_curves_are_the_logs_figures(tmp_path):
    first, second = read_runs([logged_run(tmp_path / n / "run", 3, **ROUTING) for n in "ab"])
    assert (first.name, second.name) == ("a/run", "b/run")
    drawn = {p.key: p.series_of(first) for panels in SECTIONS.values() for p in panels}
    assert np.array(drawn["cross_entropy"]).tolist() == [[1, 3], [6, 2]]
    assert [drawn[key].values[0] for key in ROUTING] == [4.5, 3, 20]


def test_a_long_run_keeps_its_spikes():
    values = np.where(np.arange(100_000) == 77_777, 50.0, 1.0)
    steps, least, mean, largest = charts._spans(Series(np.arange(100_000), values))
    assert len(steps) <= charts.POINTS
    assert (least.max(), largest.max()) == (1, 50)
    assert abs(steps[mean.argmax()] - 77_777) < 100_000 / charts.POINTS


def test_refusals(tmp_path):
    out = "--out", tmp_path / "page.html"
    assert "is no run folder" in refusal("report", tmp_path, *out)
    log = logged_run(tmp_path / "run", 3) / "metrics.jsonl"
    assert "must name an .html file" in refusal("report", log.parent, "--out", log)
    log.write_text(log.read_text().replace('"step": 2', "step"))
    assert "metrics.jsonl, line 2 is damaged" in refusal("report", log.parent, *out)
    assert not (tmp_path / "page.html").exists()
