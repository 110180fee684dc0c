import concurrent.futures
import functools
import gc
import json
import re
import sys
import time
import weakref

import jax
import numpy as np
import pytest
import xarray
from grids import DATA, MODELS, OPTIMUM, PARTS, X, Y, run, serial
from problems import compilations, interrupt, run_regression, squared_error, unchecked
from toolkit import gaussian

import simplicity_jax as sj
from simplicity_jax._src.core import progress
from simplicity_jax._src.study import jobs
from simplicity_jax._src.study.cost import Cost

pytestmark = unchecked


@pytest.fixture
def computed(monkeypatch):
    """The options of each run."""
    seen = []

    def estimate(*problem, **options):
        seen.append(options)
        return sj.estimate_llc(*problem, **options)

    monkeypatch.setattr(jobs, "estimate_llc", estimate)
    return seen


def test_each_cell_is_the_plain_call_and_all_share_their_programs(tmp_path):
    run(data=(X, Y), by={"low": PARTS["low"]})  # at a minimum and off one, where stages differ
    with (
        compilations() as compiled,
        pytest.warns(RuntimeWarning, match="step 10 low on web"),
    ):
        found = run()
    assert not compiled and found.llc.dims == ("step", "part", "data")
    for step, part, data in ((10, "high", "code"), (20, "low", "web")):
        cell = found.sel(step=step, part=part, data=data)
        alone = run_regression(MODELS[step], DATA[data], mask=PARTS[part])
        for name in ("llc", "raw_llc", "stderr", "ok", "regime", "message"):
            assert cell[name].item() == getattr(alone, name)
    found.to_netcdf(tmp_path / "study.nc")
    xarray.testing.assert_identical(xarray.load_dataset(tmp_path / "study.nc"), found)


def test_only_what_is_new_is_computed(tmp_path, computed):
    def count(*given, **options):
        computed.clear()
        return run(*given, path=tmp_path, **options), len(computed)

    first, ran = count({10: MODELS[10]})
    assert ran == 4 and sj.load(tmp_path / first.file[0, 0, 0].item()).llc == first.llc[0, 0, 0]
    second, ran = count()
    assert ran == 4
    np.testing.assert_array_equal(second.llc, serial().llc)
    renamed = {"late": lambda: MODELS[20], "twin": lambda: MODELS[20].copy()}
    with pytest.warns(RuntimeWarning, match="same weights: late = twin"):
        assert count(renamed, {"text": DATA["web"]}, by={"other name": PARTS["low"]})[1] == 0

    one = {"models": OPTIMUM, "data": (X, Y), "by": {"low": PARTS["low"]}}
    changes = {"models": np.nextafter(OPTIMUM, 9), "data": (X, np.append(Y[:-1], Y[0]))}
    changes |= {"key": jax.random.key(1), "by": {"low": np.arange(4) < 1}, "nbeta": 9.0}
    changes |= {"localization": 2.0, "baseline": "start", "sampler": sj.samplers.sgld(2e-3)}
    for name, value in changes.items():
        assert count(**one | {name: value})[1] == 1, name
    assert count(**one | {"baseline": "mode", "progress": False})[1] == 0
    doubled = {"loss_fn": lambda w, batch: 2 * squared_error(w, batch)}
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="failed"):
        patch.setattr(jobs, "estimate_llc", lambda *_, **__: 1 / 0)
        assert run(**one | doubled, path=tmp_path).failed.all()
    assert count()[1] == 0


def test_a_failure_is_recorded_and_the_others_go_on(tmp_path):
    def lost():
        raise OSError("the disk is gone")

    models = {0: lost, 5: np.nan * OPTIMUM, **MODELS}
    with pytest.warns(RuntimeWarning, match="failed. In 8 of 16 cells.*the disk is gone"):
        found = run(models, path=tmp_path)
    assert found.failed.all(("part", "data")).values.tolist() == [True, True, False, False]
    assert "loss_fn is not finite" in found["message"][1, 0, 0].item() and not found.ok[:2].any()
    np.testing.assert_array_equal(found.llc[2:], serial().llc)
    records = [json.loads(path.read_text()) for path in tmp_path.glob("llc-5-*.failed.json")]
    assert len(records) == 4 and "Traceback" in records[0]["traceback"]

    (damaged := tmp_path / found.file[2, 0, 0].item()).write_bytes(b"cut")
    with pytest.warns(RuntimeWarning, match="damaged.*Delete that file"):
        assert run(path=tmp_path).failed.sum() == 1
    assert damaged.read_bytes() == b"cut"
    (tmp_path / "study.json").write_text('{"study_format_version": 9}')
    with pytest.raises(ValueError, match="format version 9"):
        run(path=tmp_path)


def test_models_are_held_one_at_a_time():
    alive, counts = weakref.WeakValueDictionary(), []

    def load(step):
        gc.collect(0)
        counts.append(len(alive))
        alive[len(counts)] = model = OPTIMUM + np.float32(step / 100)
        return model

    run({step: functools.partial(load, step) for step in range(6)}, (X, Y))
    assert len(counts) >= 6 and max(counts) <= 1


def test_a_dict_is_one_pytree_if_the_loss_takes_it_whole(monkeypatch):
    def loss_fn(params, batch):
        return squared_error(params["w"], (batch["x"], batch["y"]))

    monkeypatch.setattr(jobs, "estimate_llc", lambda *_, **__: run_regression())
    model, examples = {"w": OPTIMUM}, {"x": X, "y": Y}
    for models, steps in ((model, [0]), ({"a": model, "b": model}, ["a", "b"])):
        for data, names in ((examples, ["data"]), ({"c": examples, "d": examples}, ["c", "d"])):
            found = run(models, data, loss_fn, by=None)
            assert [list(found[x]) for x in ("step", "part", "data")] == [steps, ["all"], names]
    with pytest.raises(KeyError, match="'y'"):
        run(model, {"x": X}, loss_fn, by=None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"by": "heads"}, "by must be one of"),
        ({"by": "head"}, "no attention layer"),
        ({"by": {"all": PARTS["low"]}}, "is the whole model"),
        ({"by": {"none": "Dense_9"}}, "matches no trainable weight"),
        ({"mask": np.arange(4) == 0}, "No part lies wholly within"),
        ({"models": {1: OPTIMUM, 1.5: OPTIMUM}}, "all whole numbers or all strings"),
        ({"num_step": 5}, "unexpected keyword"),
        ({"burn_in": 500}, "leaves no step"),
        ({"checkpoint_dir": "x"}, "Pass path"),
        ({"executor": 4}, "must be a concurrent.futures.Executor"),
        ({"probes": [1.0]}, "probes.* must be an array"),
    ],
)
def test_bad_arguments_raise_before_any_work(given, message, computed):
    with pytest.raises((ValueError, TypeError), match=message):
        run(**given)
    assert not computed


def test_it_calibrates_once_and_keeps_that(tmp_path, monkeypatch, computed):
    searched = []

    def noted(problem, models, *args, find_setting=jobs.find_setting, **options):
        searched.append(len(models))
        return find_setting(problem, models, *args, **options)

    monkeypatch.setattr(jobs, "find_setting", noted)
    models = {step: OPTIMUM + np.float32(step / 100) for step in range(5)}
    given = {"data": (X, Y), "localization": None, "path": tmp_path, "by": {"low": PARTS["low"]}}
    assert run(models, dry_run=True, **given).will_calibrate and not list(tmp_path.iterdir())
    first = run(models, **given)
    second = run({-1: 1.1 * OPTIMUM, **models}, **given)
    assert searched == [3] and len(computed) == 6 and first.relative
    assert {x["localization"] for x in computed} == {sj.relative(second.localization)}
    assert run(models, dry_run=True, **given).cells_left == 0
    assert run({9: 2 * OPTIMUM}, dry_run=True, **given).will_calibrate


def test_susceptibilities_are_the_closed_form_within_their_errors():
    options = {"sampler": sj.samplers.underdamped(0.005, momentum=0.75), "num_chains": 32}
    options |= {"localization": gaussian.GAMMA, "num_steps": 1800, "burn_in": 200, "batch_size": 64}
    found = run(gaussian.START, (X, Y), probes=gaussian.PROBES, mask=gaussian.EVERY, **options)
    assert list(found.part) == ["all", "low", "high"]
    assert found.susceptibility.dims == ("step", "part", "data", "probe")
    for part, mask in PARTS.items():
        cell, exact = found.sel(part=part).squeeze(), gaussian.susceptibility(mask)
        assert cell.llc == pytest.approx(gaussian.llc(mask), abs=4 * float(cell.stderr))
        assert (abs(cell.susceptibility - exact) < 4 * cell.susceptibility_stderr).all()
        assert cell.susceptibility_stderr.max() < 0.1 * abs(exact).max()


@pytest.mark.parametrize("batch_size", [16, 256])
def test_one_probe_gets_its_susceptibility_from_the_default_sampler(batch_size):
    """The sample that stands in for L is then the probe itself, and alone would give zero."""
    options = {
        "sampler": None,
        "num_chains": 64,
        "num_steps": 4000,
        "thin": 4,
        "batch_size": batch_size,
    }
    options |= {"localization": gaussian.GAMMA, "by": None, "probes": (X[:1], Y[:1])}
    found = run(gaussian.START, (X, Y), **options).squeeze()
    (exact,) = gaussian.susceptibility(gaussian.EVERY, rows=slice(1))
    assert abs(found.susceptibility - exact) < 3 * found.susceptibility_stderr < 0.25 * exact


def test_the_parts_of_a_model(monkeypatch):
    def head(*shape):
        return {"kernel": np.ones(shape, np.float32)}

    def loss_fn(model, batch):
        return sum(x.sum() for x in jax.tree.leaves(model)) * batch

    monkeypatch.setattr(jobs, "estimate_llc", lambda *_, **__: run_regression())
    layer = {name: head(3, 2, 1) for name in ("query", "key", "value")} | {"out": head(2, 1, 3)}
    models = {1: {"a": layer}, 2: {"a": layer, "b": layer}}
    found = run(models, Y, loss_fn, by="head")
    assert list(found.part) == ["all", "a/head_0", "a/head_1", "b/head_0", "b/head_1"]
    assert np.isnan(found.llc).sum(("part", "data")).values.tolist() == [2, 0]
    assert not found.failed.any() and "no such part" in found["message"][0, 3, 0].item()
    assert list(run(models[2], Y, loss_fn, by="head", mask="b").part[1:]) == [
        "b/head_0",
        "b/head_1",
    ]
    assert list(run(models[1], Y, loss_fn, by="layer").part) == [
        "all",
        *(f"a/{x}" for x in sorted(layer)),
    ]


def test_a_worker_with_other_floats_is_refused():
    refused = pytest.warns(RuntimeWarning, match="failed.*jax_enable_x64 differs")
    with concurrent.futures.ThreadPoolExecutor(1) as executor, jax.enable_x64(), refused:
        run(OPTIMUM, (X, Y), executor=executor)


def test_a_dry_run_counts_the_gradients_and_computes_no_cell(tmp_path, computed):
    done = run({10: MODELS[10]}, path=tmp_path)
    files, _ = set(tmp_path.rglob("*")), computed.clear()
    cost = run(path=tmp_path, dry_run=True)
    assert not computed and set(tmp_path.rglob("*")) == files
    assert (cost.cells, cost.cells_left) == (8, 4) and cost.stored[0].all()
    assert cost.total_gradients == pytest.approx(int(done.gradient_evaluations.sum()), rel=0.3)
    assert cost.total_seconds >= cost.seconds.sum() > 0 and cost.memory > 2**26
    assert cost.message.startswith("4 of 8 cells are left")


def test_one_bar_shows_the_time_left_while_no_cell_ends(monkeypatch, capsys):
    shown = []

    def estimate(*problem, **options):
        began = time.monotonic()
        while " left" not in "".join(shown) and time.monotonic() - began < 30:
            shown.append(capsys.readouterr().err)
            time.sleep(0.05)
        return sj.estimate_llc(*problem, **options)

    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(jobs, "estimate_llc", estimate)
    monkeypatch.setattr("simplicity_jax._src.study.driver.rehearse", lambda _: Cost(1, 100.0, 0, 0))
    run(progress=True)
    assert re.search(r"Study:.* 0/8 cells \[.*13:\d\d left", "".join(shown))
    assert "LLC" not in "".join(shown) + capsys.readouterr().err


def test_a_cell_saves_its_chains_after_short_ones_that_saved_none(tmp_path, monkeypatch):
    def estimate(*problem, **options):
        if len(list(tmp_path.glob("llc-*.npz"))) == 1:
            interrupt(functools.partial(sj.estimate_llc, *problem), 40, **options)
            raise KeyboardInterrupt
        found = sj.estimate_llc(*problem, **options)
        assert not list(tmp_path.glob("*.chains"))
        return found

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jobs, "estimate_llc", estimate)
        run(path=tmp_path)
    assert len(list(tmp_path.glob("*.chains/chains_*"))) == 1
    np.testing.assert_array_equal(run(path=tmp_path).llc, serial().llc)
