"""Every name, argument and flag in the API page of commit ab37dd6 keeps working."""

import json
import subprocess
import sys
from fractions import Fraction

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import orbax.checkpoint as ocp
import pytest
import released_runs as runs
from matplotlib.figure import Figure
from released_runs import DATA, PARAMS, X, bend, key, loss_fn

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:This LLC is not reliable")
PROBLEM = {"loss_fn": loss_fn, "params": PARAMS, "data": DATA}
SHORT = {"sampler": sj.samplers.sgld(1e-3), "num_steps": 20, "num_chains": 2, "progress": False}
OLD_DEFAULTS = {"localization": 1.0, "baseline": "start"}


def test_status_codes():
    names = "OK DIVERGED NON_FINITE_LOSS NOT_A_MINIMUM STEP_TOO_LARGE NOISY_GRADIENTS NOT_SETTLED"
    assert [sj.Status[name] for name in [*names.split(), "IMPRECISE"]] == list(range(8))
    assert "diverged" in sj.Status.DIVERGED.message
    advice = runs.estimate(sampler=sj.samplers.sgld(1.0), num_steps=50).message
    assert advice.startswith("DIVERGED") and "sampler=None" in advice


def mean_loss(params):
    return loss_fn(params, DATA).mean()


def probes(params):
    return loss_fn(params, DATA)[:3]


def test_estimate_llc_and_its_result(tmp_path):
    result = sj.estimate_llc(
        key=key(),
        **PROBLEM,
        localization=runs.LOCALIZATION,
        nbeta=runs.NBETA,
        sampler=sj.samplers.adaptive(step_size=0.4, heat=0.02),
        num_chains=3,
        num_steps=3000,
        burn_in=500,
        batch_size=32,
        n=64,
        mask=["kernel", "bias"],
        observables={"loss": mean_loss, "probes": probes},
        thin=50,
        control_variates=True,
        microbatches=2,
        compute_dtype=jnp.float32,
        matmul_precision="highest",
        devices=jax.devices()[:1],
        chains_at_once=3,
        checkpoint_dir=tmp_path / "run",
        checkpoint_every=300.0,
        progress=False,
    )
    assert isinstance(result, sj.LLCResult) and result.check() is result and result.ok
    assert result.llc == pytest.approx(runs.exact_llc(), rel=0.1) and 0 < result.stderr < 0.3
    assert result.trace.shape == (3, 3000) and result.observables["probes"].shape == (3, 50, 3)
    per_chain = (result.per_chain, result.status, result.gradient_evaluations)
    assert all(x.shape == (3,) for x in (*per_chain, *result.tuned.values()))
    assert {"step_size", "momentum", "restarts"} <= set(result.tuned)
    assert (result.nbeta, result.localization) == (runs.NBETA, runs.LOCALIZATION)
    assert result.sampler["step_size"] == pytest.approx(0.4) and result.settings["burn_in"] == 500
    assert result.loss == pytest.approx(0, abs=1e-6) and result.message == sj.Status.OK.message
    assert result.wbic == pytest.approx(64 * float(result.llc) / runs.NBETA, rel=1e-3)
    evidence = "rhat ess drift drift_stderr distance step_bias noise_bias descent"
    for name in [*evidence.split(), "descent_stderr"]:
        assert np.isfinite(getattr(result.diagnostics, name)).all()
        assert type(result.metrics(prefix="a/")[f"a/{name}"]) is float
    assert {f"llc/{name}" for name in ("llc", "stderr", "ok", "loss", "wbic", "status")} <= set(
        result.metrics()
    )

    draws = result.observables["probes"]
    found = sj.influence(losses=draws, queries=draws, correlation=True)
    np.testing.assert_allclose(np.diag(found), -1, rtol=1e-3)
    found = sj.susceptibility(
        component=result, full=result, loss="loss", probes="probes", baseline=0.0
    )
    gap = np.asarray(result.observables["loss"][..., None] - draws)
    expected = (result.observables["loss"][..., None] * (gap - gap.mean((0, 1)))).mean((0, 1))
    np.testing.assert_allclose(found, expected, rtol=1e-2, atol=1e-7)
    sj.save(path=tmp_path / "llc.npz", result=result)
    assert sj.load(path=tmp_path / "llc.npz").llc == result.llc
    assert sj.to_xarray(result=result)["probes"].dims[:2] == ("chain", "draw")
    assert sj.plot.traces(result, ax=(ax := Figure().subplots())) is ax


@pytest.mark.parametrize(
    "sampler",
    [
        sj.samplers.sgld(step_size=1e-3, noise="rademacher"),
        sj.samplers.rmsprop_sgld(step_size=1e-4, decay=0.99, stabilizer=0.1, noise="auto"),
        sj.samplers.underdamped(step_size=2e-3, momentum=0.9, noise="gaussian"),
        sj.samplers.sgnht(step_size=2e-3, diffusion=0.1, noise="gaussian"),
        sj.samplers.nuts(target_acceptance=0.8, max_tree_depth=10),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_samplers(sampler):
    result = runs.estimate(sampler=sampler, num_steps=3000, burn_in=300)
    assert result.llc == pytest.approx(runs.exact_llc(), rel=0.2)


@pytest.mark.parametrize(("transform", "batch_size"), [(lambda fn: fn, None), (jax.jit, 16)])
def test_a_users_sampler(transform, batch_size):
    options = {"num_steps": 2000, "batch_size": batch_size}
    result = transform(lambda size: runs.estimate(sampler=runs.Heavy(size), **options))(2e-3)
    assert result.llc == pytest.approx(runs.exact_llc(), rel=0.15)
    tuned = {name: float(x[0]) for name, x in result.tuned.items()}
    assert tuned["last_step"] == 1999 and tuned["dimension"] == 8
    assert 80 <= tuned["probes"] <= 100 and tuned["identity_error"] < 1e-2
    assert (tuned["noise"] > 1) == (batch_size is not None)
    assert np.isfinite(result.diagnostics.acceptance)


def test_other_sources_of_data():
    def make_batch(key):
        return jax.tree.map(lambda x: jnp.asarray(x)[jax.random.choice(key, 64, (16,))], DATA)

    for data in (make_batch, runs.batches()):
        result = runs.estimate(data=data, n=64, sampler=sj.samplers.sgld(1e-3), burn_in=50)
        assert result.llc == pytest.approx(runs.exact_llc(), rel=0.25)


def test_sensitivity():
    axes = {"localization": [1, 10], "nbeta": [50.0], "step_size": [1e-3, 2e-3, 3e-3]}
    grid = sj.llc_sensitivity(key=key(), **PROBLEM, **axes, **SHORT)
    assert grid.llc.shape == (2, 1, 3) and grid.trace.shape == (2, 1, 3, 2, 20)
    np.testing.assert_allclose(grid.sampler["step_size"][0, 0], axes["step_size"])
    ax = sj.plot.sensitivity(grid, against="step_size", ax=Figure().subplots())
    assert len(ax.containers) == 2


def squares(params, x):
    return sum(jnp.sum(w**2) for w in jax.tree.leaves(params)) + x


def test_layers_and_heads():
    layer = nn.MultiHeadDotProductAttention(num_heads=2, qkv_features=2)
    params = {"params": {"attend": layer.init(key(), X[None])["params"]}}
    problem = {"key": key(), "loss_fn": squares, "params": params, "data": np.zeros(4)}
    problem |= SHORT | OLD_DEFAULTS
    assert list(sj.llc_by_layer(**problem, depth=1)) == ["attend"]
    heads = sj.llc_by_head(**problem)
    assert list(heads) == ["attend/head_0", "attend/head_1"]
    mask = sj.attention_head(params=params, layer="attend", head=1)
    assert sj.estimate_llc(**problem, mask=mask).llc == heads["attend/head_1"].llc
    assert len(sj.plot.by_layer(heads, ax=Figure().subplots()).patches) == 2


def test_numpyro_and_volume():
    def model(x):
        numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=x)

    x = X[:, 0]
    options = SHORT | OLD_DEFAULTS | {"sampler": sj.samplers.sgld(0.02), "num_steps": 4000}
    found = sj.numpyro_llc(key=key(), model=model, point={"mean": x.mean()}, data=(x,), **options)
    assert found.llc == pytest.approx(0.5, rel=0.25)
    problem = {"loss_fn": squares, "params": jnp.zeros(2), "data": np.zeros(1), "mask": True}
    volume = sj.volume_llc(key=key(), **problem, radius=0.5, multiplicity=1, num_particles=256)
    assert volume.ok and volume.llc == pytest.approx(1, rel=0.1) and 0 < volume.stderr < 0.1
    assert volume.multiplicity == 1 and volume.thresholds.shape == volume.volumes.shape


def cube(w, x):
    return w * x**3


def test_effective_degree_and_penalty():
    ends = {"inputs": np.float32([[-1], [-1]]), "endpoints": np.float32([[1], [1]])}
    shared = {"key": key(), "apply_fn": cube, "params": 2.0, "num_paths": 2, **ends}
    shared |= {"num_nodes": 12, "max_degree": 5, "normalize": False, "basis": "chebyshev"}
    shared |= {"nodes": "chebyshev", "pca": None, "damping": 1e-6, "embed_fn": lambda w, x: x}
    shared |= {"path_fn": lambda x1, x2, a: a * x1 + (1 - a) * x2}
    how = {"batch_size": 8, "matmul_precision": "highest", "devices": None, "progress": False}
    result = sj.effective_degree(**shared, **how).check()
    assert isinstance(result, sj.EDResult) and result.ok and result.stderr < 1e-3
    np.testing.assert_allclose([result.ed, *result.per_path, result.metrics()["ed/ed"]], 3, 1e-3)
    assert result.spectrum[3] == pytest.approx(0.5, rel=1e-3) and result.tail_share < 0.01
    assert result.example_outputs.shape == (*result.example_nodes.shape, 1)
    assert result.example_coefficients.shape == (result.settings["max_degree"] + 1, 1)
    for plot in (sj.plot.path_fit, sj.plot.spectrum):
        assert plot(result, ax=(ax := Figure().subplots())) is ax

    anchors = {"labels": 2 * ends["inputs"], "endpoint_labels": 2 * ends["endpoints"]}
    penalty = jax.jit(lambda w: sj.degree_penalty(**shared | {"params": w}, **anchors))
    assert penalty(2.0) == pytest.approx(3, rel=1e-3)
    slope = jax.jit(jax.grad(lambda w: sj.degree_penalty(**shared | {"params": w})))(2.0)
    assert slope == pytest.approx(1.5, rel=1e-2)
    assert sj.sine_ramp(peak_value=2.0, ramp_steps=300)(100) == pytest.approx(1)


def test_tracker_and_compare(tmp_path):
    measures = {"ed": lambda key, params: sj.effective_degree(key, bend, params, X, num_paths=6)}
    tracker = sj.Tracker(key=key(), measures=measures, every=10)
    assert tracker.update(step=1, params=PARAMS) == {} and "ed/ed" in tracker.update(0, PARAMS)
    saved = {"weights": jax.tree.map(lambda w: w / 2, PARAMS)}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(10, args=ocp.args.Composite(state=ocp.args.StandardSave(saved)))
    options = {"get_params": lambda tree: tree["weights"], "item": "state"}
    assert list(tracker.update_from_checkpoints(directory=tmp_path, like=saved, **options)) == [10]
    steps, values, errors, ok = tracker.curve(name="ed")
    assert list(steps) == [0, 10] and values[1] < values[0] and (errors > 0).all() and ok.all()
    change = sj.compare(first=tracker.history[0]["ed"], second=tracker.history[10]["ed"])
    difference, stderr, differs, ok = change
    assert change.difference == difference == pytest.approx(values[1] - values[0])
    assert change.stderr == stderr > 0 and change.differs and differs and change.ok and ok
    assert sj.plot.along_training(tracker, names="ed", ax=Figure().subplots()).lines


def test_baselines():
    b, problem = sj.baselines, {"key": key(), **PROBLEM, "mask": "bias"}
    batched = problem | {"batch_size": 32}
    assert b.parameter_norm(**problem) == pytest.approx(np.linalg.norm(PARAMS["bias"]))
    assert b.hessian_trace(**batched, num_probes=2) == pytest.approx(2, rel=1e-3)
    assert b.top_eigenvalue(**batched, num_steps=3) == pytest.approx(1, rel=1e-3)
    assert b.sharpness(**batched, radius=0.5, num_steps=5) == pytest.approx(1 / 8, rel=1e-2)
    expected = np.max(PARAMS["bias"] ** 2) / 8
    found = b.adaptive_sharpness(**batched, radius=0.5, num_steps=20)
    assert found == pytest.approx(expected, rel=0.05)


def test_linear_networks():
    assert sj.dln.learning_coefficient(widths=[6, 6, 6, 6], rank=2) == (Fraction(31, 2), 3)
    assert sj.dln.jacobian_bound(widths=[8, 8, 8], layer_ranks=[0, 8]) == 32
    teacher = sj.dln.make_teacher(seed=0, family="smooth", size_class="1k", widths=[4, 6, 3])
    assert isinstance(teacher, sj.dln.Teacher) and teacher.widths == (4, 6, 3)
    assert teacher.rank == min(teacher.layer_ranks) and teacher.theory > 0
    error, data = teacher.regression(key=key(), n=10)
    np.testing.assert_allclose(error(teacher.layers, data), np.zeros(10), atol=1e-6)


@pytest.mark.parametrize(("family", "sampler"), [("smooth", "sgld"), ("paper", "underdamped")])
def test_command_flags(tmp_path, capsys, family, sampler):
    flags = f"--class 1k --family {family} --teachers 1 --seed 3 --sampler {sampler} --chains 1"
    flags += " --step-size 1e-6 --steps 50 --batch-size 20 --widths 3 2 3"
    store, picture = tmp_path / "dln.json", tmp_path / "dln.svg"
    main(["dln", *flags.split(), "--json", str(store), "--plot", str(picture)])
    (row,) = json.loads(store.read_text())["teachers"]
    assert row["trial"]["sampler"] == sampler and row["widths"] == [3, 2, 3]
    assert "Median error" in capsys.readouterr().out and "<svg" in picture.read_text()


def test_the_module_runs_and_offers_every_choice():
    command = [sys.executable, "-m", "simplicity_jax", "dln", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    choices = "1k 10k 100k 1M 10M 100M all deepest smooth paper default rmsprop-sgld sgnht"
    assert [choice for choice in choices.split() if choice not in text] == []
