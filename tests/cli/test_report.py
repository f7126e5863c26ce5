"""`tensorkeep report`: what the page says and draws, and where it may be written."""

import base64
import io
import json
import math
import os
import sys
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.catalog.health import measures
from tensorkeep.catalog.health.measures import Measure, Measured
from tensorkeep.catalog.health.series import Events, Member, series_of
from tensorkeep.catalog.health.verdict import health_of
from tensorkeep.catalog.listing import Listed
from tensorkeep.catalog.trainer import rollbacks
from tensorkeep.catalog.trainer.run import TrainerRun, identity_of
from tensorkeep.cli import main
from tensorkeep.cli.page.findings import Findings, findings_on
from tensorkeep.cli.page.grids import MOST_COLUMNS, Norms
from tensorkeep.cli.page.rows import MOST_ROWS, sections_of
from tensorkeep.storage import locate

image = pytest.importorskip("matplotlib.image")
pytestmark = pytest.mark.filterwarnings("ignore:.*turned NaN", "error::RuntimeWarning")

BLACK, WHITE, CLEAR = [0, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]


class Page(HTMLParser):
    """A page as a browser takes it: its elements, its text, its rows' labels and its table."""

    def __init__(self, markup):
        super().__init__()
        self.elements, self.pieces = [], []
        self.feed(markup)
        self.text = "\n".join(piece for _, piece in self.pieces)
        self.labels = [piece for tag, piece in self.pieces if tag == "bdi"]
        cells = [piece for tag, piece in self.pieces if tag == "td"]
        self.table = [cells[at : at + 9] for at in range(0, len(cells), 9)]

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.pieces.append((self.elements[-1][0], data))

    def pixels(self, description):
        source = next(each["src"] for _, each in self.elements if each.get("alt") == description)
        return image.imread(io.BytesIO(base64.b64decode(source.partition(",")[2])))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(*paths):
    assert main(["report", *paths]) == 0
    return Page(Path("report.html").read_text("utf-8"))


def findings(path="run"):
    return findings_on([path], series_of([path]))


def save_run(states, path="run", losses=None):
    with tk.CheckpointManager(path, keep_last=100) as manager:
        for step, state in states.items():
            manager.save(step, state, metrics={"loss": losses[step]} if losses else None)


def diverge(path="run"):
    values = {10: 1.0, 20: 1.0, 30: 50.0, 40: math.nan}
    mask = np.array([0, -np.inf, 1])
    states = {
        step: {"calm": np.full(2, 100 / step), "wild": np.full(2, value), "mask": mask, "zero": np.zeros(2)}
        for step, value in values.items()
    }
    save_run(states, path, values)


def test_the_page_shows_when_and_where_a_run_went_bad(capsys):
    diverge()
    page = report("run")
    for line in ("The first bad step is 40", "went bad first: 'wild'", "The last good step is 30"):
        assert line in page.text
    assert "jumped most in step 30: 50x wild" in page.text
    assert "Wrote report.html" in capsys.readouterr().out
    assert page.labels == ["calm", "wild", "mask", "zero"]
    assert [each["title"] for _, each in page.elements if each.get("class") == "first"] == ["wild"]
    norms, changes = page.pixels("Norms"), page.pixels("Changes")
    for cells in (norms, changes):
        assert np.argwhere((cells == BLACK).all(axis=2)).tolist() == [[1, 3]]
    assert (norms[3] == WHITE).all()
    assert (changes[:, 0] == CLEAR).all()
    redness = changes[..., 0] - changes[..., 2]
    assert redness[1, 2] > 0.3
    assert redness[0, 1] < -0.1
    assert abs(redness[3, 1]) < 0.02
    assert [row[:2] for row in page.table] == [["10", "good"], ["20", "good"], ["30", "good"], ["40", "bad"]]
    assert "latest" in page.table[-1][2]
    assert page.table[-1][3:5] == ["loss=nan", "3"]


def test_json_has_the_verdict(capsys):
    diverge()
    assert main(["report", "run", "-o", "new/page.html", "--json"]) == 0
    verdict = {"first_bad_step": 40, "last_good_step": 30, "keys": ["wild"]}
    assert json.loads(capsys.readouterr().out) == {"path": os.path.realpath("new/page.html"), **verdict}


def test_each_tensor_is_read_once(monkeypatch):
    save_run({step: {"w": np.full(5, float(step)), "frozen": np.ones(7)} for step in (1, 2, 3)})
    sizes, real = Counter(), measures._measure_of
    monkeypatch.setattr(measures, "_measure_of", lambda values: sizes.update([len(values)]) or real(values))
    report("run")
    assert sizes == {5: 3, 7: 3}


def test_odd_names_stay_text_and_nothing_is_loaded():
    names = ["<b>&", "$x^2$", "$\\oops{$", "_leading", "\"'><i>", "层.重み", "&amp;", "two  spaces"]
    folder = "R&D 'x'"
    with tk.CheckpointManager(folder) as manager:
        state = {name: np.ones(2) for name in [*names, "a\x1b\n\u202e"]}
        manager.save(1, state, metrics=dict.fromkeys(names[:5], 1.0))
    page = report(folder)
    assert page.labels == [*names, "a\\x1b\\n\\u202e"]
    assert [piece for tag, piece in page.pieces if tag == "figcaption"] == names[:5]
    assert ("h1", folder) in page.pieces
    assert not {"i", "script", "link", "iframe"} & {tag for tag, _ in page.elements}
    links = [each[name] for _, each in page.elements for name in ("src", "href") if name in each]
    assert links
    assert all(each.startswith(("data:", "#")) for each in links)


def test_a_rollback_and_a_resume_are_shown_with_the_abandoned_branch():
    diverge()
    assert main(["rollback", "run", "--to", "20", "--yes"]) == 0
    with tk.CheckpointManager("run", keep_last=100) as manager:
        manager.resume(state := tk.load("run"))
        manager.save(30, state, metrics={"loss": 0.5})
    curve = findings().curves["loss"]
    assert curve.saved.tolist() == [[10, 20, 30], [1, 1, 0.5]]
    np.testing.assert_array_equal(curve.abandoned, [[[20, 30, 40], [1, 50, np.nan]]])
    page = report("run")
    assert "Rolled back from step 40 to step 20. Resumed from step 20." in page.text
    assert [row[1] for row in page.table] == ["good", "good", "abandoned", "good", "abandoned"]


def test_a_chart_marks_each_event_at_its_step():
    from matplotlib.figure import Figure

    from tensorkeep.cli.page import charts

    diverge()
    axes = Figure().add_subplot()
    charts._plot(axes, np.array([[1, 2, 3, 4], [1, 1e9, np.inf, np.nan]]), limit=1000)
    charts._mark_events(axes, findings()._replace(events=Events([15], [(35, 25)])))
    drawn = [(line.get_marker(), list(line.get_xdata())) for line in axes.lines]
    marks = [("x", [3, 4]), ("^", [2]), ("|", [10, 20, 30, 40]), ("<", [25])]
    assert all(each in drawn for each in [*marks, ("None", [15, 15]), ("None", [35, 25]), ("None", [40, 40])])


def test_a_long_curve_keeps_its_spikes_and_gaps():
    from tensorkeep.cli.page.charts import _thinned

    values = np.random.default_rng(0).random(100_000)
    values[[777, 50_001, 90_003]] = 9, np.nan, -9
    steps, _ = _thinned(np.arange(len(values)), values)
    assert len(steps) < 1000
    assert {0, 777, 50_001, 90_003, 99_999} <= set(steps)


def train_with_log(values):
    with tk.RunLog("run") as log, tk.CheckpointManager("run", keep_last=9, listeners=[log]) as manager:
        for step, value in enumerate(values, manager.resume(state := {"w": np.ones(1)}) + 1):
            log.add_summary({"loss": value, "note": "text", "spread": np.arange(3.0)}, step)
            if step % 2 == 0:
                manager.save(step, state)


def test_the_logs_scalars_follow_a_rollback_before_and_after_the_resume():
    train_with_log([3.0, 0.0, 5.0, 6.0])
    assert main(["rollback", "run", "--to", "2", "--yes"]) == 0
    for more in ([], [1.0, 2.0]):
        train_with_log(more)
        curves = findings().curves
        assert curves["loss"].logged[1].tolist() == [3, 0, *more]
        assert [each.tolist() for each in curves["loss"].abandoned] == [[[2, 3, 4], [0, 5, 6]]]
        assert not {"note", "spread"} & curves.keys()


def test_a_trainers_history_is_drawn_with_what_was_abandoned():
    def save(step, losses):
        tk.save(f"run/checkpoint-{step}/model.safetensors", {"w": np.ones(2)})
        history = [{"step": at, "loss": loss, "epoch": 0.1, "x": "y"} for at, loss in enumerate(losses, 1)]
        state = {"global_step": step, "log_history": [*history, {"step": 1, "huge": 10**400}, {}]}
        Path(f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))

    save(2, [4, 3.0])
    save(4, [4, 3.0, 9.0, 10.0])
    assert findings().curves["loss"].logged.tolist() == [[1, 2, 3, 4], [4, 3, 9, 10]]
    present = {at.name: identity_of(at) for at in TrainerRun(locate("run")).all.values()}
    rollbacks.record(locate("run"), rollbacks.Rollback(2, 4, present))
    save(3, [4, 3.0, 2.0])
    (name, curve), *others = findings().curves.items()
    assert (name, others, curve.logged[1].tolist()) == ("loss", [], [4, 3, 2])
    assert [each.tolist() for each in curve.abandoned] == [[[2, 3, 4], [3, 9, 10]]]
    assert [row[1] for row in report("run").table] == ["good", "good", "abandoned"]


def test_a_list_of_checkpoints_in_several_formats():
    tk.save("epoch10.safetensors", {"w": np.array([np.nan]), "late": np.ones(1)})
    np.savez("epoch2.npz", w=np.ones(1))
    page = report("epoch10.safetensors", "epoch2.npz")
    assert [(row[0], row[1], row[-1]) for row in page.table] == [
        ("2", "good", "epoch2.npz"),
        ("10", "bad", "epoch10.safetensors"),
    ]
    assert page.pixels("Norms")[page.labels.index("late"), 0].tolist() == CLEAR


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"count": np.arange(3)}, "No tensor of floats"),
        ({"w": np.zeros(3), "empty": np.zeros(0)}, "2 tensors."),
        ({"w": np.full(9, 1.7e308), "v": np.full(1, 5e-324)}, "Every step is good"),
        ({"w": np.full(1, 5e-324)}, "Every step is good"),
        ({"w": np.full(3, np.nan)}, "No step is good"),
    ],
)
def test_one_step_without_metrics(state, said):
    save_run({0: state})
    page = report("run")
    assert said in page.text
    assert "No metrics" in page.text
    assert len(page.table) == 1


@pytest.mark.parametrize(
    "losses", [[math.nan] * 2, [0, 0], [1e-320, 1.7e308], [-1e308, 1e308], [1e99, 1e-99]]
)
def test_metrics_at_the_ends_of_the_floats(losses):
    save_run({0: {"n": 0}, 1: {"n": 1}}, losses=losses)
    assert ("figcaption", "loss") in report("run").pieces


@pytest.mark.parametrize("pattern", ["*.safetensors", "manifest.json"])
@pytest.mark.parametrize("step", [2, 3])
@pytest.mark.filterwarnings("ignore:The metrics of")
def test_a_damaged_step_is_a_gap(step, pattern):
    save_run({each: {"w": np.full(2, float(each))} for each in (1, 2, 3)})
    next(Path(f"run/step-{step:08}").glob(pattern)).write_bytes(b"{")
    page = report("run")
    assert f"Step {step} is damaged" in page.text
    assert [row[1] for row in page.table] == ["damaged" if each == step else "good" for each in (1, 2, 3)]
    assert page.pixels("Norms")[0, :, 3].tolist() == [each != step for each in (1, 2, 3)]


def test_optimizer_state_is_apart_and_layers_are_in_order():
    weights = ["model/2/up", "model/2/down", "model/10/up", "model/opt/fc", "model/options/w"]
    state = ["optimizer/state/0/exp_avg", "opt/0/mu/w", "state/opt_state/1/nu", "m/w/.OPTIMIZER_SLOT/o/m"]
    sections = sections_of([weights[2], *weights[:2], *weights[3:], *state])
    assert [row.label for row in sections["Weights"]] == weights
    assert {row.label for row in sections["Optimizer state"]} == set(state)


@pytest.mark.parametrize("spelling", ["layers.{0}.experts.{1}.w", "w{0}_{1}"])
def test_many_tensors_and_steps_are_grouped_without_hiding_one(spelling):
    from tensorkeep.cli.page.document import page_of

    keys = [spelling.format(*divmod(number, 30)) for number in range(900)]
    calm = dict.fromkeys(keys, Measure(1.0))
    odd = {100: {keys[95]: Measure(1e-4)}, 200: {keys[500]: Measure(1.0, nans=1)}}
    series = [Measured(Member(step, f"s{step}"), calm | odd.get(step, {})) for step in range(250)]
    norms = Norms(len(series))
    for each in series:
        norms.add(each)
    steps = [Listed(step, f"s{step}", "complete") for step in range(250)]
    page = Page(page_of(Findings(["run"], health_of(series), steps, [], Events(), {}, norms)))
    rows, changes = sections_of(keys)["Weights"], page.pixels("Changes")
    row_of = {key: number for number, row in enumerate(rows) for key in row.keys}
    assert changes.shape[0] == len(rows) <= MOST_ROWS
    assert changes.shape[1] <= MOST_COLUMNS
    cells = np.argwhere((changes != changes[0, 1]).any(axis=2)).tolist()
    assert cells == [[row_of[keys[95]], 100 // 3], [row_of[keys[500]], 200 // 3]]
    assert "900 tensors are grouped" in page.text
    assert "3 to a column" in page.text
    assert set(keys) <= set(page.text.split())


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "target",
    [
        *("run", "new/", "run/step-00000001/manifest.json", "run/step-00000001/a.html", "run/step-00000002"),
        *("other.safetensors", "other.html", "other.safetensors/a.html"),
    ],
)
def test_a_bad_place_is_refused_before_any_reading(target, capsys, monkeypatch):
    save_run({1: {"w": np.ones(2)}})
    tk.save("other.safetensors", {"w": np.ones(2)})
    Path("other.html").write_bytes(Path("other.safetensors").read_bytes())
    before = everything()
    monkeypatch.setattr(measures, "open_stored", None)
    assert main(["report", "run", "-o", target]) == 2
    assert "Cannot" in capsys.readouterr().err
    assert everything() == before


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_replaced():
    save_run({1: {"w": np.ones(2)}})
    os.mkfifo("pipe.html")
    assert main(["report", "run", "-o", "pipe.html"]) == 2
    assert Path("pipe.html").is_fifo()


def test_a_page_is_replaced_only_by_a_whole_one():
    save_run({1: {"w": np.ones(2)}})
    Path("report.html").write_text("old")
    before = everything()
    assert main(["report", "missing"]) == 2
    assert everything() == before
    assert report("run").labels == ["w"]
    for target in ("page", "page", "run/report.html"):
        assert main(["report", "run", "-o", target]) == 0
    assert len(everything()) == len(before) + 2
    assert len(report("run").table) == 1


def test_without_matplotlib_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["report", "missing"]) == 2
    assert "tensorkeep[report]" in capsys.readouterr().err
    assert not everything()


def test_a_users_settings_are_neither_used_nor_changed():
    import matplotlib

    diverge()
    with matplotlib.rc_context({"text.usetex": True, "image.origin": "lower"}):
        page = report("run")
        assert matplotlib.rcParams["text.usetex"]
    assert page.pixels("Norms")[1, 3].tolist() == BLACK


def test_a_run_and_its_page_in_a_bucket(s3):
    diverge(run := f"{s3.url}/run")
    assert main(["report", run, "-o", f"{s3.url}/pages/report.html"]) == 0
    assert locate(f"{s3.url}/pages").names() == ["report.html"]
    page = report(run)
    assert "The first bad step is 40" in page.text
    assert "latest" in page.table[-1][2]
    assert len(page.table) == 4
