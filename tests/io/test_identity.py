"""Stored work counts only for the measurement that it came from."""

import pathlib
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from problems import KEY, regression, run_regression, squared_error, unchecked

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main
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
