import functools
import io
import json
import shutil
import zipfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import orbax.checkpoint as ocp
import pytest
import xarray
from flax import nnx
from jax.experimental.ode import odeint
from matplotlib.figure import Figure
from numpyro.contrib.module import flax_module, random_flax_module
from problems import KEY, compilations, regression, run_regression, squared_error, unchecked

import simplicity_jax as sj

pytestmark = unchecked
OPTIMUM, (X, Y) = regression()
NBETA, HESSIAN, RESIDUALS = 256 / np.log(256), X.T @ X / 256, X @ OPTIMUM - Y


def test_influence_equals_numpy_and_skips_diverged_chains():
    rng = np.random.default_rng(0)
    losses, tokens = 1000 + rng.random((3, 50, 4)), rng.random((3, 50, 2, 3))
    losses[1], tokens[..., 0, 0] = np.nan, 0.1
    a, b = losses[::2].reshape(100, -1), tokens[::2].reshape(100, -1)
    expected = -np.cov(a.T, b.T)[:4, 4:].reshape(4, 2, 3)
    np.testing.assert_allclose(sj.influence(losses, tokens), expected, atol=1e-5)
    assert (sj.influence(losses, tokens, correlation=True)[:, 0, 0] == 0).all()
    with pytest.raises(ValueError, match="same \\(chain, draw\\)"):
        sj.influence(losses, tokens[:, :9])


def test_influence_needs_little_more_memory_than_its_inputs():
    shapes = [jax.ShapeDtypeStruct((4, 500, size), jnp.float32) for size in (10_000, 1000)]
    memory = jax.jit(sj.influence).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * memory.argument_size_in_bytes


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit])
def test_baselines_on_a_quadratic(transform):
    def measure(fn, **options):
        return transform(lambda w: fn(KEY, squared_error, w, (X, Y), **options))(OPTIMUM)

    def top(matrix):
        return np.linalg.eigvalsh(matrix)[-1]

    b, batched = sj.baselines, {"batch_size": 100}
    scaled = HESSIAN * np.abs(np.outer(OPTIMUM, OPTIMUM))
    assert measure(b.top_eigenvalue, **batched) == pytest.approx(top(HESSIAN), rel=1e-3)
    assert measure(b.hessian_trace, num_probes=200, **batched) == pytest.approx(
        np.trace(HESSIAN), rel=0.02
    )
    assert measure(b.sharpness, radius=0.5, **batched) == pytest.approx(top(HESSIAN) / 8, rel=0.01)
    assert measure(b.adaptive_sharpness, **batched) == pytest.approx(top(scaled) / 8, rel=0.01)
    assert measure(b.parameter_norm) == pytest.approx(np.linalg.norm(OPTIMUM))
    part = {"mask": np.arange(4) >= 2}
    assert measure(b.top_eigenvalue, **part) == pytest.approx(top(HESSIAN[2:, 2:]), rel=1e-3)


def test_top_eigenvalue_is_the_largest_not_the_largest_in_size():
    eigenvalues = np.float32([[-9, 2, 2, 0.5]])
    found = sj.baselines.top_eigenvalue(KEY, lambda w, h: h @ w**2 / 2, jnp.ones(4), eigenvalues)
    assert found == pytest.approx(2, rel=1e-3)


def linear_model(x, y):
    w = numpyro.sample("w", dist.Normal().expand([4]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    with numpyro.plate("examples", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, sigma), obs=y)


def reduced_rank_model(x, y):
    a = numpyro.sample("a", dist.Normal().expand([5, 3]).to_event(2))
    b = numpyro.sample("b", dist.Normal().expand([3, 5]).to_event(2))
    numpyro.sample("y", dist.Normal(x @ a @ b).to_event(1), obs=y)


def test_a_regular_numpyro_model_has_half_its_dimension():
    point = {"w": OPTIMUM + 0.1, "sigma": 1.1 * RESIDUALS.std()}  # short of the optimum
    options = {"localization": 1.0, "num_steps": 8000}
    result = sj.numpyro_llc(KEY, linear_model, point, (X, Y), **options).check()
    assert result.llc == pytest.approx(5 / 2, rel=0.06)
    least = 256 * (np.log(2 * np.pi * np.mean(RESIDUALS**2)) + 1) / 2
    published = sj.numpyro_llc(KEY, linear_model, point, (X, Y), baseline="start", **options)
    drop = NBETA * (float(published.loss) - least / 256)
    assert drop > 1 and published.llc == pytest.approx(5 / 2 - drop, abs=0.15)
    assert result.wbic == pytest.approx(least + 5 / 2 * np.log(256), abs=1)
    with pytest.raises(ValueError, match="exactly the sites"):
        sj.numpyro_llc(KEY, linear_model, {"w": OPTIMUM}, (X, Y))


def test_reduced_rank_regression_in_numpyro():
    data = {"x": np.random.default_rng(0).standard_normal((100, 5)), "y": np.zeros((100, 5))}
    point = {"a": np.zeros((5, 3)), "b": np.zeros((3, 5))}
    options = {"localization": 1.0, "nbeta": 1e4, "num_steps": 8000}
    result = sj.numpyro_llc(KEY, reduced_rank_model, point, data, **options)
    assert result.llc == pytest.approx(
        float(sj.dln.learning_coefficient([5, 3, 5], 0)[0]), rel=0.08
    )


def bend(w, x):
    return jnp.tanh(x * w)


MEASURES = {
    "llc": lambda key, w: run_regression(w, key=key),
    "ed": lambda key, w: sj.effective_degree(key, bend, w, X, num_paths=20),
    "size": lambda key, w: np.abs(w).sum(),
}


@functools.cache
def tracked():
    tracker = sj.Tracker(KEY, MEASURES, every=10)
    start = np.float32(1.01) * OPTIMUM  # off the minimum, as later, so the descent compiles now
    tracker.update(0, start)
    with compilations() as compiled:
        logs = [tracker.update(step, start * (1 + step / 1000)) for step in range(1, 21)]
    return tracker, logs, compiled


def test_tracker_measures_when_due_with_one_compilation():
    tracker, logs, compiled = tracked()
    assert not compiled and list(tracker.history) == [0, 10, 20]
    assert [bool(log) for log in logs] == ([False] * 9 + [True]) * 2
    assert {"llc/llc", "llc/rhat", "ed/ed", "size"} <= set(logs[-1])
    assert all(type(value) is float for value in logs[-1].values())
    _, values, errors, _ = tracker.curve("llc")
    assert np.ptp(values) < errors.min()  # common random numbers


def test_comparison_uses_the_shared_noise():
    first, last = (tracked()[0].history[step] for step in (0, 20))
    change = sj.compare(first["ed"], last["ed"])
    assert change.differs and 0 < change.difference < first["ed"].stderr
    assert not sj.compare(first["llc"], first["llc"]).differs
    long = {"num_steps": 4000, "sampler": None}
    others = [run_regression(key=key, **long) for key in jax.random.split(KEY, 60)]
    pairs = zip(others[::2], others[1::2], strict=True)
    assert sum(sj.compare(*pair).differs for pair in pairs) <= 4
    assert sj.compare(
        first["llc"], run_regression(data=jax.tree.map(lambda x: x / 30, regression()[1]))
    ).differs
    with pytest.raises(TypeError, match="two results"):
        sj.compare(first["ed"], first["llc"])


def test_tracker_reads_orbax_checkpoints(tmp_path):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (5, 10, 100):
            model.bias[...] = jnp.full(1, float(step))
            manager.save(step, args=ocp.args.StandardSave(nnx.state(model)))
    tracker = sj.Tracker(KEY, {"at zero": lambda key, m: m(jnp.zeros(2))[0]}, every=10)
    logs = tracker.update_from_checkpoints(tmp_path, nnx.Linear(2, 1, rngs=nnx.Rngs(1)))
    assert logs == {10: {"at zero": 10}, 100: {"at zero": 100}}
    with pytest.raises(ValueError, match="holds no Orbax checkpoint"):
        tracker.update_from_checkpoints(tmp_path / "missing", model)
    with pytest.raises(ValueError, match="Cannot restore"):
        tracker.update_from_checkpoints(tmp_path, {"other": np.zeros(3)})


def test_results_come_back_whole(tmp_path):
    odd = {'../é "x"\n': {"pair": (jnp.ones((3, 2), jnp.bfloat16), [np.arange(3)])}}
    for result in (run_regression().replace(observables=odd), tracked()[0].history[0]["ed"]):
        sj.save(tmp_path / "result", result)
        loaded = sj.load(tmp_path / "result")
        assert loaded.settings == result.settings and repr(loaded) == repr(result)
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, result)


def test_files_that_cannot_be_read_say_why(tmp_path):
    sj.save(path := tmp_path / "result.npz", run_regression())
    assert "header.npy" in zipfile.ZipFile(path).namelist()
    for content in (path.read_bytes()[:-40], b"", b"text"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            sj.load(path)
    np.savez(path, header=np.array([{}], object))
    with pytest.raises(ValueError, match="not written by save"):
        sj.load(path)
    np.savez(path, header='{"format_version": 99}')
    with pytest.raises(ValueError, match="format version 99"):
        sj.load(path)


def test_a_degree_lies_along_its_paths():
    degree = tracked()[0].history[0]["ed"]
    assert float(sj.to_xarray(degree)["per_path"].mean()) == pytest.approx(float(degree.ed))


def test_plots_draw_the_results_on_the_axes_given():
    tracker = tracked()[0]
    llc, ed = tracker.history[0]["llc"], tracker.history[0]["ed"]
    figure = Figure()
    axes = figure.subplots(1, 5)
    plots = [
        sj.plot.traces,
        sj.plot.path_fit,
        sj.plot.spectrum,
        sj.plot.along_training,
        sj.plot.traces,
    ]
    shown = [llc, ed, ed, tracker, run_regression(sampler=sj.samplers.sgld(10.0))]
    assert all(plot(x, ax=ax) is ax for plot, x, ax in zip(plots, shown, axes, strict=True))
    figure.savefig(io.BytesIO())
    np.testing.assert_array_equal(axes[0].lines[0].get_ydata(), llc.trace[0])
    dots, fit = axes[1].lines[:2]
    np.testing.assert_allclose(
        np.interp(dots.get_xdata(), *fit.get_data()), dots.get_ydata(), atol=0.01
    )
    assert [bar.get_height() for bar in axes[2].patches] == list(ed.spectrum)
    panels = [axes[3], *figure.axes[5:]]
    for panel, name in zip(panels, MEASURES, strict=True):
        np.testing.assert_array_equal(panel.lines[0].get_ydata(), tracker.curve(name)[1])
    assert "DIVERGED" in axes[4].get_title()


@pytest.mark.parametrize("name", ["0010", "step_10", "run2_000010"])
def test_tracker_finds_steps_however_they_are_named(tmp_path, name):
    (tmp_path / "20.orbax-checkpoint-tmp").mkdir()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / name / "default", {"w": np.ones(2)})
        checkpointer.save(tmp_path / name.replace("10", "30"), {"w": np.ones(2) * 3})
    tracker = sj.Tracker(KEY, {"w": lambda key, params: params["w"][0]})
    logs = tracker.update_from_checkpoints(tmp_path, {"w": np.zeros(2)})
    assert logs == {10: {"w": 1}, 30: {"w": 3}}
    shutil.copytree(tmp_path / name, tmp_path / "other_5")
    with pytest.raises(ValueError, match="several runs"):
        tracker.update_from_checkpoints(tmp_path, {"w": np.zeros(2)})
    assert list(
        tracker.update_from_checkpoints(tmp_path, {"w": np.zeros(2)}, step_prefix="other")
    ) == [5]


def test_tracker_reads_what_orbaxs_v1_interface_wrote(tmp_path):
    from orbax.checkpoint import v1

    with v1.training.Checkpointer(tmp_path) as checkpointer:
        save = getattr(checkpointer, "save", None) or checkpointer.save_pytree
        save(3, {"w": jnp.ones(2)})
    tracker = sj.Tracker(KEY, {"w": lambda key, params: params["w"][0]})
    assert tracker.update_from_checkpoints(tmp_path, {"w": jnp.zeros(2)}) == {3: {"w": 1}}


def test_whatever_save_accepts_load_opens(tmp_path):
    result, path, rows = run_regression(), tmp_path / "result.npz", np.ones((3, 2))
    odd = {"a": {("a", (1, 2.5)): rows}, "b": {np.int64(1): rows, 2: None}, "c": {None: rows > 0}}
    sj.save(path, result.replace(observables=odd))
    jax.tree.map(np.testing.assert_array_equal, sj.load(path).observables, odd)
    assert sj.load(path).moved == result.moved == ("",)
    assert json.loads(np.load(path)["header"].item())["library_version"] == sj.__version__
    with pytest.raises(TypeError, match="b'bytes' cannot be saved"):
        sj.save(path, result.replace(observables={"a": {b"bytes": rows}}))
    assert "c" in sj.load(path).observables


def test_any_observables_name_reaches_netcdf(tmp_path):
    names = ["loss/test", "loss.test", "trace", " é\n", "", "-x "]
    draws = {name: np.full((3, 60, 2), i, np.float32) for i, name in enumerate(names)}
    sj.to_xarray(run_regression().replace(observables=draws)).to_netcdf(tmp_path / "llc.nc")
    stored = xarray.load_dataset(tmp_path / "llc.nc").drop_vars("trace")
    found = {x.attrs["long_name"]: int(x.max()) for x in stored.values()}
    assert found == {name: i for i, name in enumerate(names)} and stored["loss.test"].max() == 1


def test_hessians_through_a_custom_vjp():
    def loss_fn(rates, ones):
        ends = odeint(lambda y, t, k: k * y, jnp.ones(2), jnp.arange(2.0), rates)[1]
        return ends.sum() * ones

    problem = (KEY, loss_fn, np.float32([0, 1]), np.ones(1, np.float32))
    assert sj.baselines.hessian_trace(*problem, num_probes=1) == pytest.approx(1 + np.e, rel=1e-3)
    assert sj.baselines.top_eigenvalue(*problem, num_steps=2) == pytest.approx(np.e, rel=1e-3)


def subsampled_model(x, y):
    w = numpyro.sample("w", dist.Normal().expand([4]).to_event(1))
    with numpyro.plate("examples", 256, subsample_size=32) as rows:
        numpyro.sample("y", dist.Normal(x[rows] @ w), obs=numpyro.subsample(y, event_dim=0))


def module_model(x, y):
    network = flax_module("net", nn.Dense(1, use_bias=False), input_shape=(1, 4))
    with numpyro.plate("examples", len(x), subsample_size=32) as rows:
        numpyro.sample("y", dist.Normal(network(x[rows])[:, 0]), obs=y[rows])


def random_module_model(x, y):
    layer = nn.Dense(1, use_bias=False)
    network = random_flax_module("net", layer, dist.Normal(), input_shape=(1, 4))
    numpyro.sample("y", dist.Normal(network(x)[:, 0]), obs=y)


@pytest.mark.parametrize(
    ("model", "point"),
    [
        (subsampled_model, {"w": OPTIMUM}),
        (module_model, {"net$params": {"kernel": OPTIMUM[:, None]}}),
        (random_module_model, {"net/kernel": OPTIMUM[:, None]}),
    ],
)
def test_numpyro_models_give_the_chains_of_their_likelihood(model, point):
    options = {"sampler": sj.samplers.sgld(1e-3), "num_chains": 3, "num_steps": 120}
    options["localization"] = 1.0
    result = sj.numpyro_llc(KEY, model, point, (X, Y), batch_size=16, **options)
    np.testing.assert_allclose(result.trace, run_regression().trace, atol=2e-3)
    assert result.loss == pytest.approx(np.mean(RESIDUALS**2 + np.log(2 * np.pi)) / 2, rel=1e-4)
