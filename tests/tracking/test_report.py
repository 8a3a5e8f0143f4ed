import csv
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
from colo.tracking.ranking import JobOutcome, Ranking, SweepResults
from colo.tracking.report import write_run_report
from colo.tracking.results_csv import write_results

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


def make_run(folder, rows=None, **summary):
    folder.mkdir()
    summary = {"status": "finished", "layout": {"mesh": "2"}, "parameters": 5, "initial_val_loss": 9, **summary}
    (folder / "summary.json").write_text(json.dumps(summary))
    rows = rows or [{"step": 1, "loss": 3}, {"step": 2, "loss": 2, "val_loss": summary.get("val_loss")}]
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
    places = [
        page.text.index(name) for name in (f"better {MARKUP}", "worse", "stopped", f"never startedfailed{MARKUP}")
    ]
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


def charts_in(path):
    """Each chart's lines, as the heights of their points by name."""
    charts = {}
    for title, content in re.findall(r"<figcaption><b>(.*?)</b>(.*?)</figure>", path.read_text()):
        lines = re.findall(r'<polyline points="(.*?)".*?<title>(.*?)</title>', content)
        charts[title] = {name: [float(point.split(",")[1]) for point in points.split()] for points, name in lines}
    return charts


def test_a_runs_page_charts_every_figure_and_marks_the_best_step(tmp_path):
    figures = {"lr": 1, "lr/a": 1, "lr/b": 2, "aux": 1, "val_aux": 2, "val_loss/<x>": 1, "val_loss/y": None, MARKUP: 1}
    rows = [{"step": step, "loss": step, "mean_loss": 9 - step, "val_loss": 2, **figures} for step in (1, 2)]
    path = write_run_report(make_run(tmp_path / "a", rows, best_step=2, stopped_early=True), {}, "")
    charts = charts_in(path)
    assert charts["Loss"]["training"] == sorted(charts["Loss"]["training"])  # the mean, which falls
    assert charts["aux"].keys() == {"training", "validation"} and charts["Learning rate"].keys() == {"a", "b"}
    assert list(charts["Validation loss by source"]) == ["&lt;x&gt;"] and len(charts) == 5
    page = Page(path)
    assert "best step, 2" in page.text and "stopped early" in page.text and "script" not in page.tags


@pytest.mark.parametrize("peak", [12, 1e4, 1e30])
@pytest.mark.parametrize("diverged", [1, 3])
def test_diverged_runs_do_not_flatten_the_others(tmp_path, peak, diverged):
    def run(name, losses):
        rows = [{"step": step, "loss": loss, "grad_norm": loss**2} for step, loss in enumerate(losses, 1)]
        return SweepRun(name, make_run(tmp_path / name, rows, loss=losses[-1]), "finished")

    runs = [run("good", [5, 4.5, 4]), run("slow", [5, 4.9, 4.8])]
    runs += [run(f"bad{number}", [5, peak, 4.4]) for number in range(diverged)]
    path = write_sweep_report(tmp_path, runs)
    for title in ("Training loss", "Gradient norm"):
        lines = charts_in(path)[title]
        assert max(lines["good"]) - min(lines["good"]) > 100 and min(lines["bad0"]) < 0, title
    assert f"{diverged} off the chart" in path.read_text()


def outcome(number, value, status="finished", **settings):
    return JobOutcome(number, str(settings), f"/sweep/{number}", status, None, {"val_accuracy": value}, settings)


@pytest.mark.parametrize(
    ("ranking", "maximises"),
    [
        (Ranking("val_token_accuracy"), True),
        (Ranking("tokens_per_s"), True),
        (Ranking("val_loss/accuracy"), False),
        (Ranking("val_reward_loss"), False),
        (Ranking("step_s"), False),
        (Ranking("val_accuracy", "min"), False),
    ],
)
def test_a_metrics_goal_follows_its_name_unless_it_is_given(ranking, maximises):
    assert ranking.maximises == maximises


def test_settings_are_ranked_by_their_mean_over_seeds_and_after_those_that_never_failed():
    values = {"lucky": (0.9, 0.1), "steady": (0.6, 0.8), "fragile": (0.95, None)}
    jobs = []
    for name, pair in values.items():
        for seed, value in enumerate(pair):
            jobs.append(outcome(len(jobs), value or 0.99, "finished" if value else "failed", seed=str(seed), x=name))
    results = SweepResults(jobs, Ranking("val_accuracy"))
    assert [job.number for job in results.jobs] == [4, 0, 3, 2, 1, 5]
    assert [(group.name, group.count("val_accuracy")) for group in results.groups] == [
        ("x=steady", "2"),
        ("x=lucky", "2"),
        ("x=fragile", "1 of 2"),
    ]
    assert [group.mean("val_accuracy") for group in results.groups] == pytest.approx([0.7, 0.5, 0.95])
    assert results.groups[0].spread("val_accuracy") == pytest.approx(0.02**0.5)


def test_users_text_stays_text_in_results_csv(tmp_path):
    texts = ["=1+1", "+x", "-x", "@x", " =x", "-0.5", 'a,"b"\nc', "é"]
    jobs = [outcome(number, -0.25, note=text) for number, text in enumerate(texts)]
    with write_results(tmp_path, SweepResults(jobs, Ranking("val_accuracy"))).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["note"] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert [(row["rank"], row["val_accuracy"]) for row in rows] == [(str(rank), "-0.25") for rank in range(1, 9)]
    assert (tmp_path / "results.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_the_progress_line_shows_the_mean_and_a_models_own_figures(capsys):
    row = {"step": 2, "loss": 1.5, "mean_loss": 2.0, "aux": 0.25, "lr/a": 1, "step_s": 1, "tokens_per_s": 10}
    Progress(steps=9).show(row | {"val_perplexity": 1e30, "val_loss/a": None})
    line = capsys.readouterr().out
    assert "loss 1.5000  mean_loss 2.0000  aux 0.25  grad_norm" in line and line.endswith("val_perplexity 1.000e+30\n")
