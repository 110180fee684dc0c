import numpy as np
import pytest
import xarray

import simplicity_jax as sj

AXES = ("chain", "draw", "sequence", "position")


def store(seed, padded=False):
    """Every axis has one length, so that no shape gives a mix-up away."""
    rng = np.random.default_rng(seed)
    probes, loss = rng.random((4, 4, 4, 4), np.float32), rng.random((4, 4), np.float32)
    if padded:
        probes[:, :, 0, 2:] = probes[1] = loss[1] = np.nan  # and a chain that diverged
    labels = dict.fromkeys(AXES, np.arange(4))
    return xarray.Dataset({"probes": (AXES, probes), "loss": (AXES[:2], loss)}, labels)


def exact_influence(run):
    columns = run.probes.values.reshape(-1, 16)
    return -np.cov(columns.T, run.loss.values.ravel())[:16, 16].reshape(4, 4)


def exact_susceptibility(part, full):
    gap, full_gap = (run.loss - run.probes for run in (part, full))
    centred = gap - full_gap.mean(AXES[:2], skipna=False)
    return (part.loss * centred).mean(AXES[:2], skipna=False)


def test_axes_are_read_by_name():
    part, full = store(0), store(1)
    mixed = part.transpose("sequence", "draw", "position", "chain")
    np.testing.assert_allclose(
        sj.influence(mixed.probes, part.loss), exact_influence(part), atol=1e-6
    )
    found = sj.susceptibility(mixed, full.transpose(*AXES[::-1]), baseline=0)
    np.testing.assert_allclose(found, exact_susceptibility(part, full), atol=1e-6)


def test_draws_that_do_not_pair_up_are_refused():
    run = store(0)
    with pytest.raises(ValueError, match="none named 'chain'"):
        sj.influence(run.probes.sel(chain=0), run.probes.sel(chain=0))
    with pytest.raises(ValueError, match="along 'chain' differ"):
        sj.influence(run.probes.sel(chain=[0, 1]), run.loss.sel(chain=[2, 3]))
    with pytest.raises(ValueError, match="along 'sequence' differ"):
        sj.susceptibility(run, run.sortby("sequence", ascending=False), baseline=0)


def test_padding_is_nan_alone_and_a_diverged_chain_is_left_out():
    part, full = store(0, padded=True), store(1, padded=True)
    finite = [run.drop_sel(chain=1) for run in (part, full)]
    for found, exact in (
        (sj.influence(part.probes, part.loss), exact_influence(finite[0])),
        (sj.susceptibility(part, full, baseline=0), exact_susceptibility(*finite)),
    ):
        assert np.argwhere(np.isnan(found)).tolist() == [[0, 2], [0, 3]]
        np.testing.assert_allclose(found, exact, atol=1e-6)
