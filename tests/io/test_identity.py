"""Stored work counts only for the measurement that it came from."""

import errno
import pathlib
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from problems import KEY, exact_llc, regression, run_regression, squared_error, unchecked

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main
from simplicity_jax._src.dln import store
from simplicity_jax._src.dln.suite import Trial
from simplicity_jax._src.io import identity

pytestmark = unchecked


def mapped(folder, arrays):
    for i, array in enumerate(arrays):
        np.save(folder / f"{i}.npy", array)
    return tuple(np.load(folder / f"{i}.npy", mmap_mode="r") for i in range(len(arrays)))


def in_batches(folder, arrays):
    return [tuple(x[i : i + 16] for x in arrays) for i in range(0, 256, 16)]


@pytest.mark.parametrize("form", [mapped, in_batches])
def test_a_checkpoint_knows_every_row_of_the_data(tmp_path, form):
    (x, y), options = regression()[1], {"checkpoint_dir": tmp_path / "chains", "n": 256}
    first = run_regression(data=form(tmp_path, (x, y)), **options)
    before = sorted((tmp_path / "chains").rglob("*"))
    for row in (254, 255):  # a batch has only one of them
        changed = np.where(np.arange(256) == row, np.nextafter(y, np.inf), y)
        with pytest.raises(ValueError, match="another run: it differs in data"):
            run_regression(data=form(tmp_path, (x, changed)), **options)
    assert sorted((tmp_path / "chains").rglob("*")) == before
    assert run_regression(**options).llc == first.llc  # the same rows, in memory


def test_a_checkpoint_knows_the_arrays_of_a_partial(tmp_path):
    def loss_fn(table, w, batch):
        return table[0] * squared_error(w, batch)

    run_regression(loss_fn=Partial(loss_fn, np.float32([1, 2])), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="differs in the arrays of loss_fn"):
        run_regression(loss_fn=Partial(loss_fn, np.float32([1, 3])), checkpoint_dir=tmp_path)


def test_a_fingerprint_has_every_bit_and_nothing_of_the_layout(monkeypatch):
    x = np.arange(48.0).reshape(8, 3, 2)
    others = [x, x + 1e-12, x.astype(np.float32), x.reshape(8, 6), x[::-1], {"x": x}]
    others += [np.int64([1]), np.int64([2**32 + 1]), 1.0, "1.0", KEY, jax.random.key(1)]
    assert len(set(map(identity.fingerprint, others))) == len(others)
    x = x.astype(np.float32)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "i"), jax.P("i"))
    whole = identity.fingerprint(x)
    for size in (2**24, 72, 8):
        monkeypatch.setattr(identity, "_BYTES_AT_ONCE", size)
        for same in (np.asfortranarray(x), x.astype(">f4"), jax.device_put(x, rows)):
            assert identity.fingerprint(same) == whole


def test_a_fingerprint_reads_mapped_rows_a_few_at_a_time(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**15, 2**10), True)
    tracemalloc.start()
    identity.fingerprint(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 3


@pytest.mark.parametrize("address", ["s3://b/run", "az://b/run", "HTTPS://b/run", "gs://b/run"])
@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_an_address_never_becomes_a_local_folder(tmp_path, monkeypatch, capsys, address, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("etils.epath.Path", pytest.fail)  # so that nothing can be reached
    measures, path = {"norm": lambda key, w: jnp.linalg.norm(w)}, kind(address)
    calls = [
        lambda: sj.save(path, {}),
        lambda: sj.load(path),
        lambda: sj.Tracker(KEY, measures, path=path),
        lambda: sj.lm.record_losses(KEY, None, None, path, probes=None, tokenizer="."),
    ]
    if path != "gs://b/run":  # which is left to Orbax
        calls += [lambda: run_regression(checkpoint_dir=path)]
        calls += [lambda: sj.Tracker(KEY, measures).update_from_checkpoints(path, {})]
    message = f"{address[: address.index(':')]}:// addresses are not supported"
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(SystemExit):
        main(["llc", ".", "--text", "text.txt", "--out", str(path)])
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def with_a_minority(weight):
    """Only the last 0.5% of the rows have the last four features."""
    return lambda w, x: jnp.where(x[:, -1] == 0, 1, weight) * (x @ w) ** 2 / 2


def test_a_loss_that_changes_for_a_small_minority_is_another_loss(tmp_path):
    x = np.random.default_rng(0).standard_normal((2000, 8), np.float32)
    x[:-10, 4:] = 0
    for weight in (1.0, 0.0):
        problem = KEY, with_a_minority(weight), np.zeros(8, np.float32), x
        found = sj.study(*problem, localization=0.1, path=tmp_path / "study", progress=False)
        kept = x if weight else x[:-10]
        exact = exact_llc(np.linalg.eigvalsh(kept.T @ kept / 2000), 2000 / np.log(2000), 0.1)
        assert found.llc.item() == pytest.approx(exact, rel=0.06)

    def resume(loss_fn):
        return run_regression(problem[2], x, loss_fn, checkpoint_dir=tmp_path / "chains").llc

    assert resume(with_a_minority(1.0)) == resume(jax.jit(with_a_minority(1.0)))
    with pytest.raises(ValueError, match="differs in loss_fn"):
        resume(with_a_minority(0.0))


def test_a_study_keeps_its_cells_through_an_upgrade_and_learns_the_new_program(
    tmp_path, monkeypatch
):
    def file(scale):
        def loss_fn(w, batch):
            return squared_error(w, batch) * jnp.where(batch[1] == 1e9, scale, 1)

        options = {"localization": 1.0, "sampler": sj.samplers.sgld(1e-3), "num_steps": 40}
        return sj.study(KEY, loss_fn, *regression(), path=tmp_path, **options).file.item()

    first = file(1.0)
    monkeypatch.setattr(identity, "VERSION", "9.0")
    assert file(1.0) == first != file(2.0)


def test_a_failed_write_names_its_path(tmp_path, monkeypatch):
    def fill_the_disk(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*result\.npz"):
        sj.save(tmp_path / "result.npz", run_regression())


def test_two_commands_on_one_file_keep_each_others_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(Trial, "run", lambda trial, **_: {"trial": trial.as_json()})
    trials = [[Trial("1k", "deepest", 2 * i + seed) for i in range(2)] for seed in range(2)]
    commands = [store.run_trials(x, tmp_path / "dln.json", False) for x in trials]
    rows = [row for pair in zip(*commands, strict=True) for row in pair]
    assert store.read_rows(tmp_path / "dln.json") == rows and len(rows) == 4
