"""The studies that set the measures against generalisation, at smoke scale."""

import itertools
import json

import jax
import numpy as np
import pytest

import simplicity_jax as sj
from benchmarks.common.correlation import correlate
from benchmarks.common.files import StudyError
from benchmarks.common.models import ResNet
from benchmarks.studies import generalization, grokking, llc_sweep


def run(study, data_dir, out, *options):
    study.main(["--data-dir", str(data_dir), "--out", str(out), *options])
    (folder,) = out.iterdir()
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "results.json").read_text())


def test_sweep_reports_a_diverged_model_beside_the_others(data_dir, tmp_path):
    results = run(llc_sweep, data_dir, tmp_path, "--set", "learning_rates=[0.1,0.3,1e30]")
    sound, diverged = results["models"][:4], results["models"][4:]
    for model in sound:
        assert model["test_accuracy"] > 80 and model["llc"] > model["llc_tenfold"]
    assert [model["estimates"]["llc"]["status"] for model in diverged] == ["NON_FINITE_LOSS"] * 2
    assert results["correlations"]["llc with llc_tenfold"]["count"] == 4
    assert results["effects"]["momentum"]["llc"]["pairs"] == 2


def test_effects_compare_models_that_differ_in_one_factor():
    rows = [
        {"learning_rate": rate, "batch_size": batch, "momentum": momentum}
        | {"llc": batch / rate + momentum}
        for rate, batch, momentum in itertools.product((1, 2, 4), (8, 16), (0, 0.9))
    ]
    found = [llc_sweep.effect(rows, factor, "llc") for factor in llc_sweep.FACTORS]
    assert [(x["falls"], x["pairs"]) for x in found] == [(12, 12), (6, 6), (0, 6)]


def test_generalization_correlates_each_measure_with_the_gap(data_dir, tmp_path):
    options = ["--models", "vit", "--set", "vit_rates=[0.001,0.003,0.03,1e30]", "vit_decays=[1]"]
    pool = run(generalization, data_dir, tmp_path, *options)["pools"]["ViT"]
    *sound, diverged = pool["models"]
    assert diverged["measures"]["ED"]["status"] == "training diverged"
    gaps = [model["train_accuracy"] - model["test_accuracy"] for model in sound]
    for name, found in pool["with_gap"].items():
        values = [model["measures"][name]["value"] for model in sound]
        assert found["pearson"][0] == pytest.approx(np.corrcoef(values, gaps)[0, 1])
    assert pool["with_gap"]["ED"]["pearson"] != pool["with_gap"]["ED, random pixels"]["pearson"]


def test_bootstrap_interval_matches_fisher():
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    found = correlate(np.append(x, np.nan), np.append(x + noise, 0), resamples=300)
    value, *interval = found["pearson"]
    fisher = np.tanh(np.arctanh(value) + np.array([-1.96, 1.96]) / 397**0.5)
    np.testing.assert_allclose(interval, fisher, atol=0.02)
    assert found["count"] == 400 and found["kendall"][0] == pytest.approx(0.5, abs=0.06)


def test_grokking_resumes_to_the_same_curves(tmp_path, monkeypatch):
    task = grokking.Grokking(grokking.SCALES["smoke"])
    monkeypatch.setattr(grokking, "Grokking", lambda scale: task)  # to compile only once
    whole = run(grokking, tmp_path, tmp_path)["runs"][0]["rows"]
    for path in tmp_path.glob("*/*/seed1-step[46]0.*"):
        path.unlink()
    resumed = run(grokking, tmp_path, tmp_path)["runs"][0]["rows"]
    for before, after in zip(whole, resumed, strict=True):
        assert before | {"cpu_seconds": 0} == after | {"cpu_seconds": 0}
        assert after["llc/ok"] == (after["llc/status"] == sj.Status.OK)
    assert whole[-1]["train_loss"] < whole[0]["train_loss"]


def test_divisions():
    operands, quotients = grokking.divisions(97)
    assert len(np.unique(operands, axis=0)) == 97 * 96
    assert quotients.tolist() == [a * pow(b, -1, 97) % 97 for a, b in operands.tolist()]
    with pytest.raises(StudyError, match="prime"):
        grokking.divisions(91)


def test_landmarks():
    curves = {"train_accuracy": [50] + [99] * 5, "validation_accuracy": [1, 1, 20, 96, 99, 99]}
    curves |= dict.fromkeys(grokking.MEASURES, (0, 1, 5, None, 2, 4))
    rows = [{"step": i} | {name: curve[i] for name, curve in curves.items()} for i in range(6)]
    found = grokking.landmarks(rows)
    assert found["transition"] == [2, 3]
    assert found["courses"]["norm"] == {"before": 1, "during": 5, "after": 3, "peak_step": 2}


def test_paper_scale_is_resnet18():
    scale = llc_sweep.SCALES["paper"]
    model = ResNet(10, scale.patch, scale.widths, scale.blocks)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 32, 32, 3)))
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == 11_173_962
