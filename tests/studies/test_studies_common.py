"""The readers, the training loop, the runner and the baselines that the studies share."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from benchmarks.common import regularizers
from benchmarks.common.comparison import Method, Scale, compare
from benchmarks.common.data import load_cifar10, read_cola, split
from benchmarks.common.files import StudyError
from benchmarks.common.reports import Report
from benchmarks.common.study import Study, chosen_scale, command_line
from benchmarks.common.training import (
    State,
    Training,
    loss_and_gradient,
    on_batches,
    predict,
    train,
)
from benchmarks.common.verdicts import paired

KEY = jax.random.key(0)
COLA = 'a1\t1\t\t"Go," she said.\nb2\t0\t*\tCafé the is.\n'


@pytest.mark.parametrize(
    "text", [COLA, COLA.replace("\n", "\r\n"), "\ufeff" + COLA, COLA + "\n\t\t\t\n", COLA.strip()]
)
def test_cola_as_editors_save_it(tmp_path, text):
    (tmp_path / "cola.tsv").write_bytes(text.encode())
    texts, labels = read_cola(tmp_path / "cola.tsv")
    assert texts.tolist() == ['"Go," she said.', "Café the is."] and labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (COLA.encode() + b"c3\t1", "line 3"), (COLA.encode("utf-16"), "UTF-8")],
)
def test_damaged_cola(tmp_path, content, message):
    (tmp_path / "cola.tsv").write_bytes(content)
    with pytest.raises(StudyError, match=f"{message}.*Download CoLA"):
        read_cola(tmp_path / "cola.tsv")


def test_cifar_layout_and_damage(tmp_path):
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    record = bytearray(3073)
    record[0], record[1 + 2 * 1024 + 5 * 32 + 7] = 9, 255  # blue, row 5, column 7
    for name in ("data_batch_1", "data_batch_3", "test_batch"):
        (folder / f"{name}.bin").write_bytes(record)
    training, test = load_cifar10(tmp_path)
    assert training.labels.tolist() == [9, 9]
    assert np.argwhere(test.pixels).tolist() == [[0, 5, 7, 2]]
    for damaged in (record[:-1], b"", b"\x0a" + record[1:]):
        (folder / "test_batch.bin").write_bytes(damaged)
        with pytest.raises(StudyError, match=r"test_batch\.bin is damaged.*Download"):
            load_cifar10(tmp_path)


def test_splits_are_disjoint():
    assert sorted(np.concatenate(split(np.arange(10), 3, None, 2))) == list(range(10))
    with pytest.raises(StudyError, match="10 examples"):
        split(np.arange(10), 8, 3)


def test_predict_keeps_every_row():
    np.testing.assert_array_equal(predict(np.negative, np.arange(7), batch_size=3), -np.arange(7))


def test_killed_training_resumes_to_the_same_state(tmp_path):
    steps, kill_at = [], [4]

    def step_fn(state, key, step, batch):
        if step in kill_at:
            raise KeyboardInterrupt(kill_at.pop())
        steps.append(step)
        return State(2 * state.params + batch, ()), 0.0

    training = Training(State(np.zeros(2), ()), on_batches(step_fn, np.arange(7.0), 2, seed=1), 8)
    with pytest.raises(KeyboardInterrupt):
        train(training, tmp_path / "run", save_every=0)
    resumed, _ = train(training, tmp_path / "run")
    assert steps == list(range(8))
    np.testing.assert_array_equal(resumed.params, train(training, None)[0].params)

    (tmp_path / "run").write_bytes((tmp_path / "run").read_bytes()[:-5])
    with pytest.raises(StudyError, match="damaged"):
        train(training, tmp_path / "run")


@dataclasses.dataclass
class Toy:
    """Trains to setting + seed. The best setting is 2, and a negative one diverges."""

    started: int = 0

    def start(self, method, setting, seed):
        self.started += 1
        value = np.nan if setting < 0 else setting + seed
        return Training(State(0.0, ()), lambda state, step: (State(value, ()), value), 1)

    def validate(self, params):
        return -abs(params - 2)

    def test(self, params):
        return {"value": params}


def test_study_tunes_then_tests_on_fresh_seeds_and_skips_finished_runs(tmp_path):
    report = Report("toy", lambda results: {})
    arguments = command_line("toy", "", {"smoke": Scale()}).parse_args(["--out", str(tmp_path)])
    toy, methods = Toy(), {"toy": Method("Toy", "x", (-1.0, 2.0, 5.0))}
    for _ in range(2):
        compare(Study(report, arguments, Scale(), "data"), toy, methods, only=None)
        assert toy.started == 6
    result = json.loads((tmp_path / "toy-smoke" / "results.json").read_text())["methods"]["toy"]
    assert [run["score"] for run in result["tuning"]] == [None, 0, -3]
    assert result["chosen"] == 2 and result["summary"]["value"] == {"mean": 4, "std": 1}
    compare(Study(report, arguments, Scale(seeds=(3, 4)), "data"), toy, methods, only=None)
    assert toy.started == 7
    with pytest.raises(StudyError, match="other settings or data"):
        Study(report, arguments, Scale(), "other data")


@pytest.mark.parametrize(
    ("candidates", "added"),
    [((0.25, 0.5), [1, 2, 4]), ((8.0, 4.0), [2, 1]), ((0.01, 0.02), [0.04, 0.08, 0.16])],
)
def test_a_search_widens_while_its_best_is_on_an_edge(tmp_path, candidates, added):
    arguments = command_line("toy", "", {"smoke": Scale()}).parse_args(["--out", str(tmp_path)])
    study = Study(Report("toy", lambda results: {}), arguments, Scale(), "data")
    compare(study, Toy(), {"toy": Method("Toy", "x", candidates)}, only=None)
    result = json.loads((tmp_path / "toy-smoke" / "results.json").read_text())["methods"]["toy"]
    assert [run["setting"] for run in result["tuning"]] == [*candidates, *added]


def test_paired_intervals_have_their_coverage_and_power():
    noise = np.random.default_rng(0).normal(size=(1000, 10))
    found = [paired(gains) for gains in noise]
    np.testing.assert_allclose(found[0][1:3], stats.ttest_1samp(noise[0], 0).confidence_interval())
    gain = np.mean([x.detectable for x in found])
    assert np.mean([x.low + gain > 0 for x in found]) == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([2, 2.1, 1.9], "held"),
        ([0, 0.1, -0.1], "did not hold"),
        ([0, 3, -3], "undecided"),
        ([-5], "undecided"),
        ([2, 2.1, np.nan], "undecided"),
    ],
)
def test_a_test_without_power_decides_nothing(gains, verdict):
    assert paired(np.array(gains, float)).verdict(worthwhile=1) == verdict


@pytest.mark.parametrize("change", ["sedes=[1]", "seeds=1", "num_candidates=two", "seeds=[0]"])
def test_bad_change_of_scale(change):
    scales = {"smoke": Scale()}
    with pytest.raises(StudyError, match="seeds"):
        chosen_scale(command_line("toy", "", scales).parse_args(["--set", change]), scales)


def test_micro_batches_give_the_whole_gradient():
    def loss_fn(w, key, x):
        return jnp.mean((w - x) ** 2)

    found = loss_and_gradient(loss_fn, 0.0, KEY, np.arange(6.0), micro_batches=3)
    np.testing.assert_allclose(found, (55 / 6, -5), rtol=1e-6)


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_takes_the_gradient_uphill(adaptive):
    weights = np.array([3.0, -4.0])  # the loss is |w|^2 / 2, so the gradient is w
    size = np.abs(weights) + 0.01 if adaptive else 1
    uphill = weights + 0.5 * size**2 * weights / np.linalg.norm(size * weights)
    sam = regularizers.sharpness_aware(optax.sgd(1.0), 0.5, adaptive)
    updates, _ = sam.update(weights, sam.init(weights), weights, grad_fn=lambda w, _: w)
    np.testing.assert_allclose(updates, -uphill, rtol=1e-5)


def test_jacobian_norm_of_a_linear_map():
    matrix = np.array([[1.0, 2.0], [3.0, 4.0]])
    _, norm = regularizers.with_jacobian_norm(KEY, lambda x: x @ matrix, jnp.ones((20000, 2)))
    assert norm == pytest.approx(30, rel=0.03)


def test_mixup_blends_inputs_and_targets_alike():
    inputs, targets = jax.jit(regularizers.mixup)(KEY, (np.arange(4.0), np.eye(4)), 4.0)
    np.testing.assert_allclose(targets @ np.arange(4), inputs, atol=1e-6)
    assert targets.max() < 1


def test_grouped_batches_cover_an_epoch_and_keep_groups_apart():
    rows = np.arange(24)
    advance = on_batches(lambda state, key, step, batch: batch, rows, 4, seed=0, groups=rows % 3)
    first, second = np.array([advance(None, step) for step in range(12)]).reshape(2, 6, 4)
    assert sorted(first.ravel()) == sorted(second.ravel()) == rows.tolist()
    assert not np.ptp(first % 3, axis=1).any() and np.any(first != second)
