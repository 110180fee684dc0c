"""Where the plain call chooses gamma, nothing that gathers results mixes two choices."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from problems import KEY, regression, run_regression, unchecked

import simplicity_jax as sj

pytestmark = unchecked
OPTIMUM, (X, Y) = regression()
# At these scales of the weights, a plain gamma of 1 is FAR, and is not.
SMALL, LARGE = 0.1, 10.0
OPTIONS = {"sampler": sj.samplers.sgld(1e-3), "num_chains": 3, "num_steps": 120}
OPTIONS |= {"batch_size": 16, "progress": False}


def two_layers(w, batch):
    return (jnp.tanh(batch[0] @ w["a"]) * w["b"] - batch[1]) ** 2


def scaled(scale):
    params = {"a": scale * OPTIMUM, "b": np.float32(1)}
    return params, (X / max(scale, 1), np.tanh(min(scale, 1) * X @ OPTIMUM))


def plain(key, model, **options):
    return sj.estimate_llc(key, two_layers, *model, **OPTIONS | options)


def test_a_tracker_keeps_the_first_choice_through_a_restart(tmp_path):
    alone = {scale: plain(KEY, scaled(scale)) for scale in (SMALL, LARGE)}
    assert alone[SMALL].relative and not alone[LARGE].relative
    with pytest.warns(RuntimeWarning, match="differ in localization"):
        assert not sj.compare(*alone.values()).ok
    with pytest.raises(ValueError, match="differ in localization"):
        sj.plot.by_layer(alone)
    with pytest.raises(ValueError, match="differ in localization"):
        sj.plot.along_training({i: {"llc": x} for i, x in enumerate(alone.values())})

    for step, scale in enumerate((SMALL, LARGE, LARGE)):
        tracker = sj.Tracker(KEY, {"llc": plain}, path=tmp_path / "history.npz")
        tracker.update(step, scaled(scale))
    assert [row["llc"].gamma for row in tracker.history.values()] == [alone[SMALL].gamma] * 3


def test_a_tracker_keeps_the_baseline_of_an_older_curve(tmp_path):
    published = plain(KEY, scaled(SMALL), localization=1.0, baseline="start")
    sj.save(tmp_path / "history.npz", {0: {"llc": published}})
    tracker = sj.Tracker(KEY, {"llc": plain}, path=tmp_path / "history.npz")
    tracker.update(1, scaled(SMALL))
    assert tracker.history[1]["llc"].llc == published.llc


def test_a_measure_that_hides_its_choice_is_named():
    tracker = sj.Tracker(KEY, {"bare": lambda key, model: plain(key, model).llc})
    with pytest.warns(UserWarning, match="'bare' leaves localization"):
        tracker.update(0, scaled(SMALL))


def test_a_grid_has_one_choice():
    given = OPTIONS | {"localization": None, "nbeta": [46.0, 1000.0]}
    grid = sj.llc_sensitivity(KEY, two_layers, *scaled(SMALL), **given)
    assert grid.relative.all() and np.ptp(grid.localization) == 0


def test_layers_share_one_choice_along_a_tracker(tmp_path):
    def layers(key, model, **setting):
        return sj.llc_by_layer(key, two_layers, *model, **OPTIONS | setting)

    tracker = sj.Tracker(KEY, {"layers": layers}, path=tmp_path / "history.npz")
    metrics = tracker.update(1, scaled(SMALL))
    tracker = sj.Tracker(KEY, {"layers": layers}, path=tmp_path / "history.npz")
    with pytest.warns(RuntimeWarning, match=r"not reliable. In a \(see also b\): "):
        tracker.update(2, scaled(LARGE))
    history = sj.load(tmp_path / "history.npz")
    results = [x for row in history.values() for x in row["layers"].values()]
    assert results[0].gamma == plain(KEY, scaled(SMALL)).gamma
    assert len(results) == 4 and all(x.relative and x.gamma == results[0].gamma for x in results)
    assert metrics["layers/a/llc"] == tracker.curve("layers/a")[1][0] == results[0].llc
    assert sj.to_xarray(tracker)["layers.b"].values.tolist() == [x.llc for x in results[1::2]]
    legend = sj.plot.along_training(tracker, ax=Figure().add_subplot()).get_legend()
    assert {"a", "b"} <= {text.get_text() for text in legend.get_texts()}


def test_an_entry_of_a_dict_is_checked_as_any_measure_is(tmp_path):
    def tracker(scale):
        measure = {"sizes": lambda key, w: {"sum": w.sum(), "most": scale * w.max()}}
        return sj.Tracker(KEY, measure, path=tmp_path / "history.npz")

    assert tracker(1).update(1, np.ones(2)) == {"sizes/sum": 2, "sizes/most": 1}
    with pytest.raises(ValueError, match="'sizes' has changed"):
        tracker(2).update(2, np.ones(2))
    gammas = iter([1.0, 2.0])
    varying = sj.Tracker(KEY, {"x": lambda k, w: {"a": run_regression(localization=next(gammas))}})
    varying.update(1, OPTIMUM)
    with pytest.raises(ValueError, match="another localization"):
        varying.update(2, OPTIMUM)


def test_a_susceptibility_needs_one_baseline():
    watched = {"loss": lambda w: w @ w, "probes": lambda w: w**2}
    runs = [run_regression(observables=watched, baseline=x) for x in ("mode", "start")]
    for pair in (runs, map(sj.to_xarray, runs)):
        with pytest.raises(ValueError, match="differ in baseline"):
            sj.susceptibility(*pair)


def test_metrics_are_arrays_under_jit_and_a_tracker_says_where_it_belongs():
    def metrics(w):
        degree = sj.effective_degree(KEY, lambda w, x: (x @ w) ** 2, w, np.eye(4), num_paths=4)
        return run_regression(w).metrics("llc") | degree.metrics()

    with warnings.catch_warnings(action="ignore"):
        direct, traced = metrics(np.ones(4, "f")), jax.jit(metrics)(np.ones(4, "f"))
    assert direct.keys() == traced.keys() > {"llc/llc", "llc/status", "ed/ed"}
    assert all(traced[x] == pytest.approx(direct[x], rel=0.01) for x in ("llc/llc", "ed/ed"))
    tracker = sj.Tracker(KEY, {"size": lambda key, w: w.sum()})
    with pytest.raises(ValueError, match="after the jitted step"):
        jax.jit(tracker.update)(1, np.ones(4))
