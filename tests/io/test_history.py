"""A tracker's curve is of one quantity along one run, and nothing measured is lost."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from problems import KEY, regression, run_regression, squared_error, unchecked

import simplicity_jax as sj

pytestmark = [unchecked, pytest.mark.filterwarnings("error:Steps of the history")]
W, (X, Y) = regression()
TOTAL = {"total": lambda key, w: w.sum()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.npz"


def train(path, values, measures=TOTAL, **options):
    """At each step, weights whose sum is that value."""
    tracker = sj.Tracker(KEY, measures, path=path, **options)
    for step, value in values.items():
        tracker.update(step, np.float32([value, 0]))
    return tracker


def totals(path):
    return {step: row["total"] for step, row in sj.load(path).items()}


def save_run(folder, trees):
    with ocp.CheckpointManager(folder) as manager:
        for step, tree in trees.items():
            manager.save(step, args=ocp.args.StandardSave(tree))
    return folder


def llc(**options):
    return {"llc": lambda key, w: run_regression(w, key=key, **options)}


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"localization": 200.0}, "localization"),
        ({"data": (X, Y + 1)}, "loss or data"),
        ({"loss_fn": lambda w, batch: 2 * squared_error(w, batch)}, "loss or data"),
    ],
)
def test_a_restart_with_another_quantity_is_refused(path, change, named, step):
    sj.Tracker(KEY, llc(), path=path).update(1, W)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"'llc' has changed.*another {named}") as refusal:
        sj.Tracker(KEY, llc(**change), path=path).update(step, W * step)
    assert refusal.value.results["llc"].llc == run_regression(**change).llc
    assert path.read_bytes() == before


def test_a_scalar_or_compiled_measure_that_has_changed_is_refused(path):
    train(path, {1: 1, 2: 2})
    for other in (lambda key, w: 1.1 * w.sum(), jax.jit(lambda key, w: jnp.sum(w**2))):
        with pytest.raises(ValueError, match=r"step 2 it has another value \(2\., now"):
            train(path, {3: 3}, {"total": other})
    train(path, {3: 3}, {"total": jax.jit(lambda key, w: w.sum()), "new": lambda key, w: 0.0})
    assert totals(path) == {1: 1, 2: 2, 3: 3}


def test_one_curve_never_has_two_localizations():
    gammas = iter([1.0, 10.0])
    measure = {"llc": lambda key, w: run_regression(w, localization=next(gammas))}
    (tracker := sj.Tracker(KEY, measure)).update(1, W)
    with pytest.raises(ValueError, match=r"first result's localization, or sj\.calib") as refusal:
        tracker.update(2, W)
    assert list(tracker.history) == [1] and refusal.value.results["llc"].localization == 10


def test_a_restarted_job_repeats_steps(path):
    train(path, {1: 1, 2: 2, 3: 3})
    train(path, {2: 2})
    assert totals(path) == {1: 1, 2: 2, 3: 3}
    other_device = {"total": lambda key, w: w.sum() * np.float32(1.001)}
    with pytest.warns(UserWarning, match="from 2 on are of other weights.*history.earlier1.npz"):
        train(path, {2: 2.1}, other_device)
    train(path, {3: 3.1, 4: 4.1}, other_device)
    assert totals(path) == pytest.approx({1: 1, 2: 2.1, 3: 3.1, 4: 4.1}, rel=2e-3)
    assert totals(path.with_name("history.earlier1.npz")) == {1: 1, 2: 2, 3: 3}


@pytest.mark.parametrize("every", [2, 3])
def test_a_second_training_run_is_kept_apart(path, every):
    train(path, {step: step for step in range(1, 9)}, every=2)
    with pytest.warns(UserWarning, match="other weights"):
        tracker = train(path, {step: -step for step in range(1, 7)}, every=every)
    assert totals(path) == {step: -step for step in range(every, 7, every)}
    assert totals(path.with_name("history.earlier1.npz")) == {2: 2, 4: 4, 6: 6, 8: 8}
    assert [list(history) for history in tracker.earlier] == [[2, 4, 6, 8]]


def test_without_a_path_a_second_run_is_kept_apart_too():
    tracker = train(None, {1: 1, 2: 2})
    tracker.update(1, np.float32([1]))
    with pytest.warns(UserWarning, match="earlier"):
        tracker.update(1, np.float32([5]))
    assert tracker.history == {1: {"total": 5}} and list(tracker.earlier[0]) == [1, 2]


def test_a_second_tracker_erases_nothing(path):
    first, second = train(path, {1: 1}), train(path, {})
    sj.save(path, first)
    first.update(2, np.float32([2, 0]))
    with pytest.raises(ValueError, match="Another tracker has written") as refusal:
        second.update(3, np.float32([7, 0]))
    assert totals(path) == {1: 1, 2: 2} and refusal.value.results == {"total": 7}


def test_steps_are_whole_numbers():
    with pytest.raises(ValueError, match=r"whole number; got 0\.25"):
        train(None, {0.25: 1, 0.5: 2})
    assert list(train(None, {2.0: 1, np.int8(3): 1}).history) == [2, 3]


def test_checkpoints_are_measured_again_only_if_something_changed(path, tmp_path):
    def read(folder, scale=1.0):
        seen = []
        measure = {"total": lambda key, x: seen.append(int(x["w"][0])) or scale * x["w"].sum()}
        tracker = sj.Tracker(KEY, measure, path=path)
        logs = tracker.update_from_checkpoints(tmp_path / folder, {"w": np.zeros(1)})
        return {step: log["total"] for step, log in logs.items()}, seen

    def write(folder, values):
        save_run(
            tmp_path / folder, {step: {"w": np.full(1, 1.0 * x)} for step, x in values.items()}
        )

    write("a", {1: 1, 2: 2, 3: 3})
    assert read("a") == ({1: 1, 2: 2, 3: 3}, [1, 2, 3])
    write("a", {4: 4})
    shutil.move(tmp_path / "a", tmp_path / "moved")
    assert read("moved") == ({1: 1, 2: 2, 3: 3, 4: 4}, [3, 4])
    with pytest.raises(ValueError, match="has changed"):
        read("moved", 2.0)
    with pytest.warns(UserWarning, match="measured again"):
        assert read("moved", 1.001)[0][2] == 2.002
    path.with_name("history.weights.npz").unlink()
    with pytest.raises(ValueError, match="has changed"):
        read("moved", 2.0)
    for folder, values in {"b": {2: 20, 3: 30}, "c": {7: 70}}.items():
        write(folder, values)
        with pytest.warns(UserWarning, match="other weights"):
            assert read(folder)[0] == values == totals(path)
    assert len(list(tmp_path.glob("history.earlier*"))) == 3


def test_the_stored_weights_fit_any_model(path):
    model = nnx.Linear(2, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "i"), jax.P("i"))
    params = {"model": model, "key": KEY, "rate": 0.1, "act": jax.nn.relu, "count": np.int64(3)}
    params["sharded"] = jax.device_put(np.ones(2), rows)

    def tracker(scale):
        return sj.Tracker(KEY, {"x": lambda k, p: scale * p["model"](X[0, :2])[0]}, path=path)

    tracker(1).update(1, params)
    model.bias[...] += 1
    with pytest.raises(ValueError, match="has changed"):
        tracker(2).update(2, params)
    assert tracker(1).update(2, params)


def test_checkpoints_are_never_rounded_to_like(tmp_path):
    stored = {"fine": jnp.float32([1 + 2**-20]), "coarse": jnp.ones(1, jnp.bfloat16), "key": KEY}
    like = {"fine": jnp.zeros(1, jnp.bfloat16), "coarse": jnp.zeros(1), "key": jax.random.key(1)}
    seen = []
    tracker = sj.Tracker(KEY, {"x": lambda key, tree: seen.append(tree) or 0.0})
    save_run(tmp_path, {1: stored | {"step": 1}})
    for given in (like, jax.eval_shape(lambda: like)):
        tracker.update_from_checkpoints(tmp_path, given | {"step": 0})
        assert seen[-1]["fine"].item() == 1 + 2**-20 and seen[-1]["coarse"].dtype == np.float32
        assert seen[-1]["key"] == KEY and isinstance(seen[-1]["fine"], jax.Array)
    with pytest.raises(ValueError, match="Cannot restore"):
        tracker.update_from_checkpoints(tmp_path, like | {"step": 0, "fine": jnp.zeros(2)})


def test_a_module_is_never_rounded_either(tmp_path):
    saved, like = (nnx.Linear(2, 1, param_dtype=x, rngs=nnx.Rngs(0)) for x in ("f4", "bfloat16"))
    save_run(tmp_path, {1: nnx.state(nnx.Sequential(saved))})
    tracker = sj.Tracker(KEY, {"w": lambda key, model: model.layers[0].kernel[0, 0]})
    logs = tracker.update_from_checkpoints(tmp_path, nnx.Sequential(like))
    assert logs[1]["w"] == saved.kernel[0, 0].item()


def test_weights_are_found_in_a_training_state_that_other_devices_saved(tmp_path):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:4], "i"), jax.P("i"))
    params = jax.device_put({"a": np.arange(4, dtype=np.float32), "b": np.ones(8, "f4")}, rows)
    moments = {"mu": jax.tree.map(jnp.zeros_like, params)}
    save_run(tmp_path, {i: {"params": params, "opt_state": moments, "step": i} for i in (1, 2)})
    notes = tmp_path / "2" / "_CHECKPOINT_METADATA"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"commit_timestamp_nsecs": None}))
    for sharding in tmp_path.rglob("_sharding"):  # as if these devices were not here
        sharding.write_text(sharding.read_text().replace('id\\": ', 'id\\": 10'))
    like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in params.items()}
    tracker = sj.Tracker(KEY, {"x": lambda key, w: sum(x.sum() for x in jax.tree.leaves(w))})
    for given in (like, {"params": like}):
        assert tracker.update_from_checkpoints(tmp_path, given) == {1: {"x": 14}}
    with pytest.raises(ValueError, match="Cannot restore"):
        tracker.update_from_checkpoints(tmp_path, {"a": like["a"]})
