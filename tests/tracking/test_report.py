import io
import json
import math
import re
import sys
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest

from colo.tracking import SweepRun, write_sweep_report
from colo.tracking.charts import Series, line_chart
from colo.tracking.progress import Progress
from colo.tracking.report import write_run_report

MARKUP = """</pre></title><script>alert("x")</script><img src=x onerror='y'>&amp;"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def make_run(folder, **summary):
    folder.mkdir()
    summary = {"status": "finished", "layout": {"mesh": "2"}, "parameters": 5, "initial_val_loss": 9, **summary}
    (folder / "summary.json").write_text(json.dumps(summary))
    rows = [{"step": 1, "loss": 3}, {"step": 2, "loss": 2, "val_loss": summary.get("val_loss")}]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_a_runs_page_is_self_contained_and_keeps_users_text_as_text(tmp_path):
    folder = make_run(tmp_path / "<b>run", val_loss=2.5, sample=MARKUP, error=MARKUP)
    page = Page(write_run_report(folder, {"data": {"path": MARKUP}}, MARKUP))
    assert page.text.count(MARKUP) == 4 and "<b>run" in page.text and "2.5000" in page.text
    assert not {"script", "img", "link"} & set(page.tags) and page.links == []
    assert page.tags.count("polyline") == 2


def test_a_sweeps_page_ranks_finished_runs_and_lists_failed_ones_last(tmp_path):
    runs = [
        SweepRun("never started", tmp_path / "missing", "failed", MARKUP),
        SweepRun("worse", make_run(tmp_path / "lr=1 #?", val_loss=2.5), "finished"),
        SweepRun("stopped", make_run(tmp_path / "c", val_loss=0.5, status="interrupted"), "interrupted"),
        SweepRun(f"better {MARKUP}", make_run(tmp_path / "d", val_loss=1.5), "finished"),
    ]
    write_run_report(runs[1].folder, {}, "")
    page = Page(write_sweep_report(tmp_path, runs))
    places = [page.text.index(name) for name in (f"better {MARKUP}", "worse", "stopped", f"never started{MARKUP}")]
    assert places == sorted(places) and "script" not in page.tags
    assert page.tags.count("polyline") == 6
    assert [(tmp_path / unquote(link)).exists() for link in page.links] == [True]


def test_a_failed_job_is_not_ranked_by_the_summary_of_an_earlier_run(tmp_path):
    runs = [
        SweepRun("stale", make_run(tmp_path / "a", val_loss=0.5), "failed", "the data has changed"),
        SweepRun("fresh", make_run(tmp_path / "b", val_loss=2.5), "finished"),
    ]
    page = write_sweep_report(tmp_path, runs).read_text()
    assert re.findall(r"<tr><td>(\d*)<td>.*?</i>(\w+)", page) == [("1", "fresh"), ("", "stale")]


@pytest.mark.parametrize("values", [[0.0], [5.0, 5.0], [-3.0, -3.0], [1e-12, 2e-12], [1.0, 1e30], [1.0, math.nan]])
def test_any_values_are_drawn_inside_the_chart(values):
    chart = line_chart("t", [Series("s", list(enumerate(values, 1)))])
    points = [point.split(",") for point in re.search('points="(.*?)"', chart)[1].split()]
    assert len(points) == sum(map(math.isfinite, values))
    assert all(0 <= float(x) <= 520 and 0 <= float(y) <= 200 for x, y in points)


def test_a_long_curve_is_thinned_without_losing_a_spike():
    chart = line_chart("t", [Series("s", [(step, 9.0 if step == 54_321 else 1.0) for step in range(100_000)])])
    heights = [point.split(",")[1] for point in re.search('points="(.*?)"', chart)[1].split()]
    assert len(heights) < 1000 and len(set(heights)) == 2


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(monkeypatch, terminal):
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii", newline="")
    output.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", output)
    progress = Progress(steps=9)
    for step in (1, 2):
        progress.advance(step)
        progress.show({"step": step, "loss": 1.5, "grad_norm": 1, "lr": 0.1, "step_s": 1, "tokens_per_s": 10})
    progress.close()
    progress.say("é")
    text = output.buffer.getvalue().decode()
    assert ("\r" in text) == terminal
    assert all(part in text for part in ("step 2/9", "loss 1.5000", "eta")) and text.endswith("?\n")
