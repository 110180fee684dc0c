import functools
import itertools
import json
import sys
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main
from simplicity_jax._src.dln import suite, teachers
from simplicity_jax._src.llc.drive import Run


@pytest.mark.parametrize(
    ("widths", "rank", "value"),
    [
        ([5, 3, 5], 0, Fraction(13, 2)),
        ([5, 4, 5], 0, 8),
        ([4, 3, 8], 0, 6),
        ([8, 3, 4], 0, 6),
        ([3, 8, 4], 0, 6),
        ([2, 2, 2, 2], 0, Fraction(3, 2)),
        ([6, 6, 6, 6], 2, Fraction(31, 2)),
        ([10, 41, 27], 10, 135),
        ([8, 8, 8], 0, 24),
    ],
)
def test_known_values(widths, rank, value):
    found, _ = sj.dln.learning_coefficient(widths, rank)
    assert isinstance(found, Fraction) and found == value


@pytest.mark.parametrize("depth", [1, 2, 3, 5])
def test_a_product_of_scalars_has_its_depth_as_multiplicity(depth):
    assert sj.dln.learning_coefficient([1] * (depth + 1), 0) == (Fraction(1, 2), depth)


def test_formula_equals_the_minimum_over_partitions():
    rng = np.random.default_rng(0)
    for _ in range(200):
        widths = rng.integers(1, 7, rng.integers(2, 6)).tolist()
        rank = int(rng.integers(min(widths) + 1))
        d, depth = sorted(w - rank for w in widths), len(widths) - 1
        least = min(
            sum(e[i] * (e[j] + d[j + 1] - d[j]) for i in range(depth) for j in range(i + 1))
            for e in itertools.product(range(d[0] + 1), repeat=depth)
            if sum(e) == d[0]
        )
        value, _ = sj.dln.learning_coefficient(widths, rank)
        assert 2 * value == rank * (widths[0] + widths[-1] - rank) + least


@pytest.mark.parametrize("family", ["deepest", "smooth", "paper"])
@pytest.mark.parametrize("seed", range(8))
def test_teachers_have_their_stated_ranks_and_jacobian(family, seed):
    teacher = sj.dln.make_teacher(seed, family, widths=[4, 6, 3, 5])
    layers = [np.asarray(layer, float) for layer in teacher.layers]
    rank = functools.partial(np.linalg.matrix_rank, tol=1e-5)
    assert tuple(map(rank, layers)) == teacher.layer_ranks
    assert rank(np.linalg.multi_dot(layers)) == teacher.rank
    blocks = [
        np.kron(
            functools.reduce(np.matmul, layers[:k], np.eye(4)),
            functools.reduce(np.matmul, layers[k + 1 :], np.eye(layers[k].shape[1])).T,
        )
        for k in range(3)
    ]
    bound = sj.dln.jacobian_bound(teacher.widths, teacher.layer_ranks)
    assert 2 * bound == rank(np.hstack(blocks))
    aoyagi, _ = sj.dln.learning_coefficient(teacher.widths, teacher.rank)
    assert teacher.theory == (max(aoyagi, bound) if family == "paper" else aoyagi)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sj.dln.learning_coefficient([3], 0), "widths must include"),
        (lambda: sj.dln.learning_coefficient([3, 2, 3], 3), "rank cannot exceed"),
        (lambda: sj.dln.jacobian_bound([3, 2, 3], [1]), "layer_ranks must hold 2"),
        (lambda: sj.dln.make_teacher(0, "deep"), "family must be one of"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_batches_from_indices_equal_the_stored_ones(monkeypatch):
    teacher = sj.dln.make_teacher(0, "paper", widths=[4, 6, 3])
    moved, rows = [layer + 0.1 for layer in teacher.layers], jnp.array([3, 50, 99])
    stored_loss, stored = teacher.regression(KEY, 100)
    monkeypatch.setattr(teachers, "_MAX_STORED_BYTES", 0)
    loss_fn, indices = teacher.regression(KEY, 100)
    assert indices.shape == (100,) and np.abs(stored[0]).max() > 9
    expected = stored_loss(moved, jax.tree.map(lambda x: x[rows], stored))
    np.testing.assert_allclose(loss_fn(moved, indices[rows]), expected, rtol=1e-4)


def test_default_finds_the_local_value_and_ignores_rescaling():
    teacher = teachers.Teacher("paper", (8, 8, 8), (0, 8), [jnp.zeros((8, 8)), jnp.eye(8)])
    assert sj.dln.learning_coefficient(teacher.widths, 0)[0] == 24 and teacher.theory == 32
    loss_fn, data = teacher.regression(KEY, 10_000)
    for scale in (1, 10):
        layers = [teacher.layers[0] / scale, teacher.layers[1] * scale]
        options = {"localization": 100, "batch_size": 64, "tolerance": 0.01}
        result = sj.estimate_llc(KEY, loss_fn, layers, data, **options)
        assert result.check().llc == pytest.approx(32, rel=0.05)
    roaming = sj.estimate_llc(KEY, loss_fn, teacher.layers, data, batch_size=64)
    assert roaming.diagnostics.relative_distance > 1 and roaming.regime == sj.Regime.LOCAL


def test_command_prints_stores_skips_and_plots(tmp_path, capsys, monkeypatch):
    store, picture = tmp_path / "results" / "dln.json", tmp_path / "dln.png"
    arguments = ["dln", "--widths", "9", "8", "10", "--steps", "4000", "--batch-size", "100"]
    arguments += ["--json", str(store), "--plot", str(picture)]
    main([*arguments, "--teachers", "1"])
    first, ran, run = capsys.readouterr().out.splitlines()[1], [], suite.Trial.run
    monkeypatch.setattr(suite.Trial, "run", lambda t, **o: ran.append(t.index) or run(t, **o))
    main([*arguments, "--teachers", "2"])
    assert ran == [1] and first in capsys.readouterr().out
    stored = json.loads(store.read_text())
    assert stored["format_version"] == 2 and picture.read_bytes().startswith(b"\x89PNG")
    for row in stored["teachers"]:
        assert row["llc"] == pytest.approx(row["theory"], rel=0.1)
        assert row["exact"] == pytest.approx(row["theory"], rel=0.05)
    row = stored["teachers"][0]
    assert f"{row['exact']:.1f}" in first and f"{row['llc'] / row['exact'] - 1:+.1%}" in first


@pytest.mark.parametrize("widths", [(2, 5, 4), (5, 4, 2, 6, 3), (4, 5, 2), (3, 4)])
def test_the_population_loss_is_the_mean_over_inputs(widths):
    teacher = sj.dln.make_teacher(0, "paper", widths=widths)
    moved, (loss_fn, data) = [np.asarray(w) + 0.3 for w in teacher.layers], teacher.population()
    # Two-point Gauss nodes integrate a quadratic exactly.
    x = 10 / 3**0.5 * np.array(list(itertools.product((-1, 1), repeat=widths[0])))
    outputs, targets = (functools.reduce(np.matmul, w, x) for w in (moved, teacher.layers))
    assert jax.jit(loss_fn)(moved, data) == pytest.approx(np.mean((outputs - targets) ** 2), 1e-4)


def test_a_large_teacher_resumes_on_other_devices(tmp_path, capsys, monkeypatch):
    flags = "--protocol scaled --gradients exact --widths 9 8 10 --teachers 1 --steps 4000"
    arguments = ["dln", *flags.split(), "--no-exact", "--json", str(store := tmp_path / "a.json")]
    monkeypatch.setattr(suite, "_RESUMABLE_FROM", 0)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(suite.Trial, "describe", lambda *_: sys.exit())
        main([*arguments, "--devices", "2"])
    monkeypatch.setattr(Run, "advance", pytest.fail)
    main([*arguments, "--chains", "2", "--devices", "1"])
    (row,) = json.loads(store.read_text())["teachers"]
    assert row["nbeta"] == 10 * 2000 and row["trial"]["num_chains"] == 2 and "exact" not in row
    assert row["llc"] == pytest.approx(row["theory"], rel=0.05)
    assert list(tmp_path.glob("[!.]*")) == [store]
    assert "needs about 0.5 GB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--widths 60000 60000", "needs about 37"), ("--devices 99", "JAX sees")],
)
def test_command_refuses_what_cannot_fit(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["dln", *flags.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", ['{"format_version": 1, "teac', "[]", '{"format_version": 9, "teachers": []}']
)
def test_command_leaves_a_file_it_cannot_read_alone(tmp_path, capsys, content):
    (store := tmp_path / "dln.json").write_text(content)
    with pytest.raises(SystemExit):
        main(["dln", "--json", str(store)])
    assert "dln.json" in capsys.readouterr().err and store.read_text() == content
