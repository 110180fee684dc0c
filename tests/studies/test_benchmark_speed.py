"""The timing commands, at sizes whose times mean nothing."""

import fcntl
import json
import math

import jax
import numpy as np
import pytest

from benchmarks import cli
from benchmarks.common.origin import current_origin
from benchmarks.speed import degree, memory, session, table
from benchmarks.speed.meters import TURNS, Timing, take_turn, timed
from benchmarks.speed.processes import ProcessFailed, in_new_process


@pytest.fixture
def here(monkeypatch):
    """Without new processes, each of which would import JAX."""
    for module in (degree, memory, session, table):
        monkeypatch.setattr(module, "in_new_process", lambda fn, *values, **variables: fn(*values))


def results_in(out):
    (path,) = out.glob("*/*/results.json")
    return json.loads(path.read_text())


def test_models_have_their_namesakes_sizes():
    rows = [table.ROWS[name] for name in ("resnet18", "gpt2", "100M")]
    assert [sum(map(math.prod, row.shapes())) for row in rows] == [11_173_962, 124_439_808, 10**8]


def test_median_and_compile_time():
    timing = Timing(first=10, repeats=[1, 9, 3, 2, 4])
    assert (timing.median, timing.compile) == (3, 7)


def test_processes_compile_together_and_are_timed_alone(tmp_path, monkeypatch):
    def call():
        try:
            with open(tmp_path / "turns") as other:
                fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
            shared.append(True)
        except BlockingIOError:
            shared.append(False)

    monkeypatch.setenv(TURNS, str(tmp_path / "turns"))
    shared = []
    take_turn(alone=False)
    timed(call, repeats=2)
    assert shared == [True, False, False]


@pytest.mark.filterwarnings("ignore:This LLC is not reliable")
def test_table_has_time_compile_time_and_memory(tmp_path, here):
    options = ["--rows", "768-32", "--columns", "floor", "plain", "--repeats", "3"]
    cli.main(["speed", "--dry-run", "--out", str(tmp_path), *options])
    (row,) = results_in(tmp_path)["rows"]
    for cell in row["cells"].values():
        assert cell["step"] == pytest.approx(np.median(cell["repeats"]))
        assert len(cell["repeats"]) == 3 and cell["compile"] > 0 and cell["peak_bytes"] > 0


def test_table_goes_on_after_a_failure_and_resumes(tmp_path, here, monkeypatch):
    def measure(column, case, repeats):
        measured.append(case.model)
        if measured == ["linear", "resnet"]:
            assert [row["name"] for row in results_in(tmp_path)["rows"]] == ["100M"]
            raise ProcessFailed("out of memory")
        return {"step": 1.0, "compile": 1.0, "peak_bytes": 1}

    measured, options = [], ["--rows", "100M", "resnet18", "gpt2", "--columns", "floor"]
    monkeypatch.setattr(table, "measure", measure)
    with pytest.raises(SystemExit, match=r"resnet18 \(floor\)"):
        cli.main(["speed", "--out", str(tmp_path), *options])
    cli.main(["speed", "--out", str(tmp_path), *options])
    assert measured == ["linear", "resnet", "transformer", "resnet"]


def test_pythonpath_chooses_the_library_but_not_the_benchmarks(tmp_path, monkeypatch):
    (tmp_path / "simplicity_jax.py").write_text("__version__ = 'another'")
    (tmp_path / "benchmarks.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert in_new_process(current_origin, JAX_PLATFORMS="cpu")["library_version"] == "another"


@pytest.mark.parametrize("name", ["cnn", "resnet18", "transformer"])
def test_models_run_and_equal_their_pytorch_twins(name):
    case = table.ROWS[name].tiny()._replace(width=8)
    weights, data = case.arrays()
    rng = np.random.default_rng(1)
    weights = [w + 0.1 * rng.standard_normal(w.shape, np.float32) for w in weights]
    with jax.default_matmul_precision("highest"):
        losses = jax.jit(case.loss_fn)(weights, data)
    assert losses.shape == (case.n,) and np.isfinite(losses).all()
    pytest.importorskip("devinterp")
    from benchmarks.speed import torch_models

    twin = getattr(torch_models, case.loss_fn.__name__)
    found = twin(torch_models.tensors(weights), *map(torch_models.torch.tensor, data))
    assert float(found) == pytest.approx(float(losses.mean()), rel=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_degree_speed_writes_its_ratios(tmp_path, here):
    cli.main(["degree-speed", "--dry-run", "--models", "tiny-mlp", "--out", str(tmp_path)])
    row = results_in(tmp_path)["models"]["tiny-mlp"]
    assert row["weights"] == 65 * 128 + 129 * 10
    assert row["ed_ratio"] == pytest.approx(row["ed_seconds"] / row["forward_seconds"])
