"""What only large or deep models meet: cropped arrays, annealing, and saving in the background."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, ZEROS, compilations, exact_llc, run_regression, unchecked, watching_chains

import simplicity_jax as sj
from simplicity_jax._src.dln.suite import Trial
from simplicity_jax._src.io.folder import Folder, _mix, checksum
from simplicity_jax._src.llc.judging.statistics import resample

CURVATURES = np.random.default_rng(0).uniform(0, 1, (3, 40, 4, 50)).astype(np.float32) ** 4


def bowl(w, constants):
    return jnp.sum(CURVATURES * (w - 1) ** 2) / 2 + constants


def test_a_chain_holds_only_the_box_around_its_mask_and_boxes_share_a_program():
    def run(layer, head):
        mask, sizes = np.zeros(CURVATURES.shape, bool), []
        mask[layer, 10::2, head] = np.tri(15, 50, 30, bool)
        with watching_chains(lambda x: sizes.append(x.chains.mode[0].size)):
            result = sj.estimate_llc(KEY, bowl, jnp.ones(mask.shape), ZEROS, mask=mask, **options)
        assert set(sizes) == {15 * 45} and result.plan["dimension"] == pytest.approx(mask.sum())
        assert result.check().llc == pytest.approx(exact_llc(CURVATURES[mask], 100, 10), rel=0.05)

    options = {"nbeta": 100.0, "localization": 10.0}
    run(1, 2)
    with compilations() as compiled:
        run(2, 0)
    assert not compiled


@unchecked
@pytest.mark.usefixtures("optimised")
def test_a_deep_product_shows_its_singular_part():
    trial = Trial(seed=7, widths=(12, 16, 16, 16, 16, 14), protocol="limit", batch_size=128)
    teacher = trial.teacher()
    assert sj.dln.jacobian_bound(teacher.widths, teacher.layer_ranks) < 0.7 * teacher.theory
    loss_fn, data = teacher.regression(KEY, 5000)
    result = sj.estimate_llc(KEY, loss_fn, teacher.layers, data, num_steps=1500, **trial.quantity)
    assert result.llc == pytest.approx(trial.exact(num_sweeps=60)["exact"], rel=0.07)


@unchecked
@pytest.mark.usefixtures("optimised")
def test_a_run_too_short_to_catch_up_is_not_annealed():
    trial = Trial(family="smooth", seed=1, widths=(24,) * 6, protocol="limit", batch_size=16)
    teacher = trial.teacher()
    loss_fn, data = teacher.regression(KEY, 5000)
    options = {"num_steps": 500, "burn_in": 400, "batch_size": 16, **trial.quantity}
    result = sj.estimate_llc(KEY, loss_fn, teacher.layers, data, **options)
    assert result.llc == pytest.approx(float(teacher.theory), rel=0.07)


@pytest.mark.usefixtures("optimised")
def test_the_heat_of_a_large_matrix_is_found_from_its_sketch():
    """Each example sees a tenth of the weights, so a batch's noise is large."""
    curvatures = np.random.default_rng(0).uniform(0.1, 1, (64, 1100)).astype(np.float32)
    seen = 10 * np.eye(10, dtype=np.float32)[np.arange(640) * 7 % 10][:, np.arange(64) % 10]
    seen = np.random.default_rng(0).permuted(seen, axis=0)

    def loss_fn(w, seen):
        return seen @ (curvatures * w**2).sum(1) / 2

    options = {"nbeta": 100.0, "localization": 10.0, "batch_size": 8, "num_chains": 1}
    result = sj.estimate_llc(KEY, loss_fn, jnp.zeros(curvatures.shape), seen, **options)
    assert result.check().llc == pytest.approx(exact_llc(curvatures, 100, 10), rel=0.015)
    assert result.diagnostics.noise_bias > 0.02 * result.llc


@unchecked
@pytest.mark.usefixtures("optimised")
def test_heat_leaves_quickly_where_many_arrays_move_the_loss_alike():
    """Their sum is 32 times stiffer than each one's mass says."""
    inputs = np.random.default_rng(0).standard_normal((4000, 48), np.float32)
    layers = [np.zeros((48, 48), np.float32)] * 32
    options = {"nbeta": 100.0, "localization": 1.0, "batch_size": 16, "num_chains": 1}
    options |= {"num_steps": 400, "burn_in": 300}

    def loss_fn(layers, x):
        return ((x @ sum(layers)) ** 2).sum(1) / 2

    found = [
        sj.estimate_llc(k, loss_fn, layers, inputs, **options) for k in jax.random.split(KEY, 3)
    ]
    assert np.mean([x.llc for x in found]) == pytest.approx(48**2 / 2, rel=0.04)


@unchecked
def test_the_chains_go_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    write, has_moved, steps = Folder._replace, threading.Event(), []

    def slowly(*args):
        steps.append(has_moved.wait(60))
        write(*args)

    monkeypatch.setattr(Folder, "_replace", slowly)
    with watching_chains(lambda x: x.clock.step > 50 and has_moved.set()):
        saved = run_regression(checkpoint_dir=tmp_path)
    assert steps == [True, True] and saved.llc == run_regression(checkpoint_dir=tmp_path).llc


def test_a_save_that_fails_in_the_background_raises(tmp_path, monkeypatch):
    def full(*args):
        raise OSError("No space left")

    monkeypatch.setattr(Folder, "_replace", full)
    with pytest.raises(OSError, match="No space"):
        run_regression(checkpoint_dir=tmp_path)


def test_a_large_arrays_checksum_is_the_same_wherever_it_lies():
    array = np.random.default_rng(0).standard_normal((5, 2**20), np.float32)
    assert checksum(array) == checksum(jax.device_put(array)) == _mix(array)


def test_many_draws_in_float32_are_resampled_within_their_range():
    weights = np.full((1, 200_000), 0.1, np.float32)
    picks = resample(weights)
    assert picks.max() == weights.size - 1 and np.abs(picks - np.arange(weights.size)).max() < 500
