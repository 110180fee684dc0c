"""The studies that set the measures against generalisation, at smoke scale."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from scipy import stats

from benchmarks.common import division
from benchmarks.common.correlation import bootstrap, kendall, lead, partial, pearson
from benchmarks.common.files import StudyError
from benchmarks.common.models import ResNet
from benchmarks.studies import generalization, grokking, llc_sweep


def run(study, data_dir, out, *options):
    study.main(["--data-dir", str(data_dir), "--out", str(out), *options])
    (folder,) = out.iterdir()
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "results.json").read_text())


def test_sweep_reports_a_diverged_model_beside_the_others(data_dir, tmp_path, optimised):
    changes = ["learning_rates=[0.1,0.3,1e30]", "blocks=0", "chain_steps=3000"]
    results = run(llc_sweep, data_dir, tmp_path, "--set", *changes)
    sound, diverged = results["models"][:4], results["models"][4:]
    for model in sound:
        assert model["test_accuracy"] > 80 and np.isfinite(model["estimate"])
        assert model["llc"] == (model["estimate"] if model["status"] == "OK" else None)
        assert model["regime"] in ("LOCAL", "FAR", "CURVATURE_ONLY")
    assert [model["status"] for model in diverged] == ["no result"] * 2
    trusted = [model for model in sound if model["status"] == "OK"]
    assert len(trusted) >= 3
    expected = stats.kendalltau(*([model[name] for model in trusted] for name in ("llc", "norm")))
    assert results["correlations"]["LLC with parameter norm"][0] == expected.statistic


def test_effects_compare_models_that_differ_in_one_factor():
    rows = [
        {"learning_rate": rate, "batch_size": batch, "momentum": momentum, "seed": seed}
        | {"llc": seed * batch / rate * (1 + momentum), "test_accuracy": rate + seed}
        for rate, batch, momentum, seed in itertools.product((2, 1, 4), (8, 16), (0, 0.9), (1, 2))
    ]
    found = [llc_sweep.effects(rows, factor) for factor in llc_sweep.FACTORS]
    assert [x["llc"].mean for x in found] == pytest.approx([75, 50, -90])
    not_ok = [row | {"llc": None} if row["seed"] == 1 else row for row in rows]
    assert llc_sweep.effects(not_ok, "learning_rate")["llc"].mean == pytest.approx(75)
    assert [x["test_accuracy"].verdict(1) for x in found] == ["held", *["did not hold"] * 2]


def test_generalization_trains_until_models_fit_and_correlates_those(
    data_dir, tmp_path, monkeypatch
):
    train, test = generalization.load_cifar10(data_dir)
    faded = test._replace(pixels=test.pixels // 4 + 60)  # so that there is a gap
    monkeypatch.setattr(generalization, "load_cifar10", lambda folder: (train, faded))
    changes = ["vit_rates=[1e-6,0.02,0.04,1e30]", "vit_decays=[0.1]", "epochs=[1,40]"]
    options = ["--models", "vit", "--set", *changes, "train_size=32"]
    pool = run(generalization, data_dir, tmp_path, *options)["pools"]["ViT"]
    idle, fitted, diverged = pool["models"][0], pool["models"][2:6], pool["models"][-1]
    assert diverged["measures"]["ED"]["value"] is None
    assert idle["train_accuracy"] < 50 and idle["epochs"] == 40
    assert [(m["epochs"], m["train_accuracy"]) for m in fitted] == [(40, 100)] * 4
    gaps = [model["train_accuracy"] - model["test_accuracy"] for model in fitted]
    assert np.ptp(gaps) > 0
    assert all(m["measures"]["LLC"]["value"] is None for m in fitted)  # too short to be ok
    for name in idle["measures"].keys() - {"LLC"}:
        values = [model["measures"][name]["value"] for model in fitted]
        assert pool["with_gap"][name]["pearson"][0] == pytest.approx(
            np.corrcoef(values, gaps)[0, 1]
        )
    assert pool["with_gap"]["ED"]["pearson"] != pool["with_gap"]["ED, random pixels"]["pearson"]


def test_bootstrap_interval_matches_fisher_and_counts_a_recipe_once():
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    grids = np.append(x, np.nan), np.append(x + noise, 0)
    found = bootstrap(pearson, *grids, resamples=300)
    fisher = np.tanh(np.arctanh(found.mean) + np.array([-1.96, 1.96]) / 397**0.5)
    np.testing.assert_allclose([found.low, found.high], fisher, atol=0.02)
    assert found.detectable == pytest.approx(2.8 * (1 - found.mean**2) / 20, rel=0.2)
    twice = [np.column_stack([grid, grid]) for grid in grids]
    assert bootstrap(pearson, *twice, resamples=300) == pytest.approx(found)


def test_partial_correlation_and_lead():
    cause, a, b = np.random.default_rng(0).normal(size=(3, 300))
    x, y = np.exp(cause + a), cause + b
    inverse = np.linalg.inv(stats.spearmanr([x, y, cause], axis=1).statistic)
    expected = -inverse[0, 1] / (inverse[0, 0] * inverse[1, 1]) ** 0.5
    assert partial(x, y, cause) == pytest.approx(expected)
    assert abs(expected) < 0.15 < kendall(x, y)
    assert np.isnan(partial(np.exp(cause), y, cause))
    assert lead(x, -y, y) == pytest.approx(kendall(x, y) - 1)


def test_grokking_resumes_to_the_same_curves(tmp_path, monkeypatch):
    task = grokking.Grokking(grokking.SCALES["smoke"])
    monkeypatch.setattr(grokking, "Grokking", lambda scale: task)  # to compile only once
    (whole,) = run(grokking, tmp_path, tmp_path)["runs"]
    late = list(tmp_path.glob("*/*/*-step[46]0.*"))
    assert len(late) == 6
    for path in late:
        path.unlink()
    (resumed,) = run(grokking, tmp_path, tmp_path)["runs"]
    for before, after in zip(whole["rows"], resumed["rows"], strict=True):
        assert before | {"cpu_seconds": 0} == after | {"cpu_seconds": 0}
        assert len({after[name] for name in grokking.DEGREES}) == 4
    assert whole["curve"] == resumed["curve"]
    assert whole["curve"][-1]["train_loss"] < whole["curve"][0]["train_loss"]


def test_divisions():
    operands, quotients = division.divisions(97)
    assert len(np.unique(operands, axis=0)) == 97 * 96
    assert quotients.tolist() == [a * pow(b, -1, 97) % 97 for a, b in operands.tolist()]
    with pytest.raises(StudyError, match="prime"):
        division.divisions(91)
    first, second = division.pairs(operands[:300], 50)
    assert first.shape == (50, 2) and np.all(first != second)


def grokking_run(values):
    """It fits at step 1, and its validation accuracy passes 10% at step 40 and 95% at 50."""
    curve = [
        {"step": i, "train_accuracy": 99 * (i > 0), "validation_accuracy": 8.5 * (i - 40) + 10}
        for i in range(101)
    ]
    rows = [{"step": i, "x": x} for i, x in zip((0, 20, 42, 45, 90), values, strict=True)]
    return {"curve": curve, "rows": rows}


def test_the_transition_is_measured_densely():
    curve = grokking_run(range(5))["curve"]
    assert grokking.landmarks(curve).tolist() == [1, 40, 50]
    scale = dataclasses.replace(grokking.SCALES["smoke"], sparse_stages=2, dense_stages=5)
    assert grokking.measured_steps(curve, scale) == [0, 35, 40, 45, 50, 55, 100]
    assert grokking.measured_steps(curve[:30], scale) == [0, 29]


@pytest.mark.parametrize(
    ("before", "verdict"),
    [((1, 1.1, 1.2), "held"), ((3, 3.1, 3.2), "did not hold"), ((1, 2, 3), "undecided")],
)
def test_a_peak_needs_a_rise_and_a_fall(before, verdict):
    runs = [grokking_run((9, x, 2, None, 1 + x / 100)) for x in before]
    assert grokking.medians(runs[0], "x")[:2] == [before[0], 2]
    assert grokking.peak(runs, "x")[-1] == verdict


def test_paper_scale_is_resnet18():
    scale = llc_sweep.SCALES["paper"]
    model = ResNet(10, scale.patch, scale.widths, scale.blocks)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 32, 32, 3)))
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == 11_173_962
