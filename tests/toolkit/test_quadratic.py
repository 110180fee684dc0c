import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, exact_llc

import simplicity_jax as sj
from simplicity_jax._src.toolkit import surface

SIZE = 60


def form(w, hessians):
    return hessians @ w @ w / 2


def measure(eigenvalues, transform=lambda f: f, **options):
    """On a Hessian with these eigenvalues, in a random basis."""
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
    hessian = (basis * eigenvalues @ basis.T)[None]

    def call(w):
        return sj.quadratic_llc(KEY, form, w, hessian, **{"nbeta": 10.0} | options)

    return transform(call)(jnp.zeros(SIZE))


@pytest.mark.parametrize(
    "eigenvalues",
    [
        np.geomspace(1e-3, 30, SIZE),
        np.where(np.arange(SIZE) < 20, 5.0, 0),
        np.linspace(-0.03, 1, SIZE),
        np.zeros(SIZE),
    ],
)
def test_the_value_is_the_closed_form_within_its_error(eigenvalues):
    found = measure(eigenvalues).check()
    assert found.llc == pytest.approx(
        exact_llc(eigenvalues, 10), abs=3 * float(found.stderr) + 1e-4
    )
    assert found.stderr <= 0.07 * found.llc + 1e-4


def test_a_slope_counts_only_from_the_start():
    eigenvalues, w = np.geomspace(1e-2, 3, SIZE), np.full(SIZE, 0.3, np.float32)
    problem = KEY, form, w, np.diag(eigenvalues)[None]
    mode = w / (1 + 10 * eigenvalues)
    found = sj.quadratic_llc(*problem, nbeta=10.0).check()
    assert found.llc == pytest.approx(exact_llc(eigenvalues, 10), rel=1e-3)
    published = sj.quadratic_llc(*problem, nbeta=10.0, baseline="start")
    assert found.llc - published.llc == pytest.approx(5 * eigenvalues @ (w**2 - mode**2), rel=1e-3)
    assert measure(eigenvalues, baseline="start").llc == measure(eigenvalues).llc


def test_under_jit_and_with_a_mask():
    eigenvalues = np.geomspace(1e-2, 10, SIZE)
    assert measure(eigenvalues, jax.jit).llc == pytest.approx(
        float(measure(eigenvalues).llc), rel=1e-3
    )
    part = measure(np.full(SIZE, 0.3), mask=np.arange(SIZE) < 8).check()
    assert part.llc == pytest.approx(8 * 3 / 8, rel=1e-3)


def test_too_few_steps_are_named_and_the_gap_holds_the_answer():
    eigenvalues = np.geomspace(1e-3, 30, SIZE)
    with pytest.warns(RuntimeWarning, match="Raise num_steps"):
        found = measure(eigenvalues, num_steps=4)
    assert not found.ok and abs(found.llc - exact_llc(eigenvalues, 10)) < found.truncation


def test_a_saddle_is_named():
    with pytest.warns(RuntimeWarning, match="curves downwards"):
        found = measure(np.where(np.arange(SIZE) < 10, -1.0, 1))
    assert found.unstable == pytest.approx(5, rel=0.25)


@pytest.mark.parametrize("curvature", [-50.0, -0.099])
def test_one_unstable_direction_is_enough(curvature):
    with pytest.warns(RuntimeWarning, match="curves downwards"):
        assert not measure(np.where(np.arange(SIZE) < 1, curvature, 1)).ok


def test_rounding_is_named_and_float64_removes_it():
    eigenvalues = np.where(np.arange(SIZE) < 3, 1e8, 1)
    with pytest.warns(RuntimeWarning, match="float64"):
        assert not measure(eigenvalues).ok
    with jax.enable_x64():
        found = measure(eigenvalues).check()
    assert found.llc == pytest.approx(exact_llc(eigenvalues, 10), rel=0.01)


def test_memory_mapped_data(tmp_path):
    np.save(tmp_path / "h.npy", np.float32([np.diag([6, 0, 0]), np.diag([0, 2, 0])]))
    data = np.load(tmp_path / "h.npy", mmap_mode="r")
    found = sj.quadratic_llc(KEY, form, jnp.zeros(3), data, nbeta=1, batch_size=1, num_probes=2)
    assert found.llc == pytest.approx(3 / 8 + 1 / 4, rel=1e-3)


def test_a_basis_too_large_to_store(monkeypatch):
    monkeypatch.setattr(surface, "_MOST_STORED", 0)
    eigenvalues = np.geomspace(1e-2, 3, SIZE)
    found = measure(eigenvalues, num_steps=30).check()
    assert found.llc == pytest.approx(exact_llc(eigenvalues, 10), abs=3 * float(found.stderr))
