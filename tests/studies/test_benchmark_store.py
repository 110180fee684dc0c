"""The result store, also on released/: files that the benchmarks of release 0.1.0 wrote."""

import json
import pathlib
import shutil

import jax
import numpy as np
import pytest
from flax import serialization

import simplicity_jax as sj
from benchmarks import cli
from benchmarks.common import comparison, reports
from benchmarks.common.files import StudyError
from benchmarks.common.store import Store, load_arrays, save_arrays
from benchmarks.common.training import State, Training, train
from benchmarks.studies import penalty_ppo
from benchmarks.validation import hard, ladder, real_data, rescaling, singular
from simplicity_jax._src.dln.store import read_rows
from simplicity_jax._src.dln.suite import Trial


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(pathlib.Path(__file__).with_name("released"), tmp_path / "out")


def versions(origins):
    return [origin["library_version"] for origin in origins]


def test_a_part_is_computed_once_and_says_where_it_is_from(tmp_path):
    assert Store(tmp_path).once("part", lambda: [1, np.nan]) == [1, None]
    assert Store(tmp_path).once("part", pytest.fail) == [1, None]
    assert Store(tmp_path, fresh=True).once("part", lambda: 2) == 2
    save_arrays(tmp_path / "arrays", {"w": np.ones(2)})
    for content in (
        json.loads((tmp_path / "part.json").read_text()),
        serialization.msgpack_restore((tmp_path / "arrays").read_bytes()),
    ):
        assert (content["format_version"], content["library_version"]) == (2, sj.__version__)
        assert content["jax"] == jax.__version__ and content["hardware"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 2, "va', "damaged"),
        ('{"format_version": 2}', "damaged"),
        ("[]", "damaged"),
        ('{"format_version": 3, "value": 1}', "format version 3"),
    ],
)
def test_unusable_part(tmp_path, content, message):
    (tmp_path / "part.json").write_text(content)
    with pytest.raises(StudyError, match=message):
        Store(tmp_path).once("part", pytest.fail)


def test_unwritable_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="Cannot write to --out"):
        cli.main(["rescaling", "--out", str(tmp_path / "file")])


def test_released_measurements_resume(released, monkeypatch):
    run = {"llc": 1.0, "stderr": 0.1, "status": "OK"}
    monkeypatch.setattr(rescaling, "estimate", lambda *settings: run)
    monkeypatch.setattr(reports, "PUBLISHED", released / "published")
    cli.main(["rescaling", "--out", str(released), "--publish"])
    results = json.loads((released / "published/rescaling.json").read_text())
    old = json.loads((released / "llc_rescaling/linear-sgld-0-2.json").read_text())["value"]
    assert results["rows"][2]["runs"] == [reports.rounded(old), run, run] and old != run
    assert versions(results["measured_with"]) == [sj.__version__, "0.1.0"]
    assert results["command"] == "python -m benchmarks rescaling --seed 2"


def test_released_teachers_open(released):
    (old,) = json.loads((path := released / "llc_dln/certified.json").read_text())["teachers"]
    assert read_rows(path) == [old]


def test_the_ladder_can_be_published_and_drawn(released, monkeypatch):
    (old,) = read_rows(released / "llc_dln/certified.json")

    def row(trial, **overrides):
        share = 0.9 if trial.sampler == "default" else 0.5
        return old | {"trial": trial.as_json(), "llc": share * old["theory"], "seconds": 7}

    monkeypatch.setattr(Trial, "run", row)
    monkeypatch.setattr(ladder, "_TWIN_WIDTH", 6)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(reports, "PUBLISHED", released / "published")
    cli.main(["ladder", "--classes", "1k", "10M", "--out", str(released), "--publish"])
    small, large = ladder.tables(json.loads((released / "published/ladder.json").read_text()))[
        "ladder"
    ].rows
    assert small[3:] == ["10.0% (-10.0%)", "7", "50.0% (-50.0%)", "7"]
    assert large[2].endswith("of 5") and large[5] == "not run"
    assert (released / "ladder/results.png").exists()


def test_hard_problems_count_catches_and_passes():
    rows = [["", 1.01, 0.01, "OK"], ["", 1.2, 0.01, "OK"], ["", None, None, "DIVERGED"]]
    problem = {"answer": [1.0, 0.0], "runs": {"default": rows}}
    tables = hard.tables({"fields": hard.FIELDS, "problems": {"one": problem}})
    assert list(tables["hard-reporting-status"].rows) == [
        ["default", "3", "1 of 2 (50%)", "1 of 1 (100%)", "1 of 3 (33%)", "1 of 2 (50%)"]
    ]
    assert [row[3] for row in tables["hard-reporting-wrong"].rows] == ["+20%"]


def test_real_data_compares_with_nuts(tmp_path, monkeypatch, capsys):
    def estimate(case, localization, run, seed):
        llc, stderr = (10, 0.3) if run == "nuts" else (11, 0.4)
        return {"llc": llc, "stderr": stderr, "status": "OK"}

    monkeypatch.setattr(real_data, "estimate", estimate)
    cli.main(["real-data", "--out", str(tmp_path)])
    assert capsys.readouterr().out.count("| 10 ± 0.3 | 11 ± 0.4 | +10.0% (+2.0 s.e.) |") == 12


def test_released_study_resumes(released, monkeypatch):
    class Experiment:
        def __init__(self, scale):
            pass

        def start(self, method, setting, seed):
            started.append((method, seed))

        def test(self, params):
            return {"return": 0.0, "train_return": 0.0, "solved": 0.0}

    started, folder = [], released / "penalty_ppo-cpu"
    monkeypatch.setattr(penalty_ppo, "PPOExperiment", Experiment)
    monkeypatch.setattr(comparison, "train", lambda training, checkpoint: (State(0, ()), 0.0))
    (folder / "runs/ed-0.1-seed3.json").unlink()
    same_runs = ["--set", "seeds=[1,2,3,4]", "widenings=0"]
    cli.main(["penalty-ppo", "--scale", "cpu", "--out", str(released), *same_runs])
    results = json.loads((folder / "results.json").read_text())
    old = json.loads((folder / "runs/ed-0.1-seed1.json").read_text())
    assert started == [("plain", 4), ("ed", 3), ("ed", 4)]
    assert results["methods"]["ed"]["runs"][0] == old
    assert versions(results["measured_with"]) == ["0.1.0", sj.__version__]
    with pytest.raises(SystemExit, match="other settings"):
        cli.main(["penalty-ppo", "--scale", "cpu", "--out", str(released), "--set", "epochs=1"])


def test_released_checkpoint_resumes(released):
    def advance(state, step):
        return state._replace(params=state.params + 1), 0.0

    training = Training(State(np.zeros(2), ()), advance, num_steps=5)
    state, step, _ = load_arrays(released / "training.checkpoint", (training.state, 0, 0.0))
    assert (state.params.tolist(), step) == ([30, 30], 3)
    assert train(training, released / "training.checkpoint")[0].params.tolist() == [32, 32]


@pytest.mark.parametrize(
    "command",
    [["grokking", "--scale", "smoke"], ["speed", "--dry-run"], ["hard", "--half", "tuning"]],
)
def test_trial_runs_are_not_published(tmp_path, command):
    with pytest.raises(SystemExit, match="publish"):
        cli.main([*command, "--publish", "--out", str(tmp_path)])


POPULATION = jax.jit(jax.value_and_grad(singular.toy_population_loss))


@pytest.mark.parametrize(
    ("name", "loss"), [("5-gon", 0.06874), ("5-gon, plus", 0.06180), ("6-gon", 0.04819)]
)
def test_the_polygons_are_the_published_critical_points(name, loss):
    mu = (np.arange(500) + 0.5)[:, None, None] / 500
    x, point = (mu * np.eye(6)).reshape(-1, 6), singular.polygon(name)
    value, gradient = POPULATION(point, None)
    assert value == pytest.approx(loss, abs=1e-5)
    assert max(np.abs(g).max() for g in gradient) < 1e-4
    assert jax.jit(singular.toy_loss)(point, x).mean() == pytest.approx(loss, abs=1e-5)
