"""Readers for CIFAR-10 (Krizhevsky, 2009) and CoLA (Warstadt, Singh and Bowman, 2019)."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree, UInt8

from benchmarks.common.files import StudyError

CIFAR_CLASSES = tuple("airplane automobile bird cat deer dog frog horse ship truck".split())  # noqa: SIM905
_CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32
_GET_CIFAR = (
    "Download the binary version from https://www.cs.toronto.edu/~kriz/cifar.html and unpack "
    "it, so that --data-dir holds cifar-10-batches-bin/."
)
_GET_COLA = (
    "Download CoLA from https://nyu-mll.github.io/CoLA/ and copy the files of its raw/ folder "
    "to cola/ in --data-dir."
)


class Images(NamedTuple):
    pixels: UInt8[np.ndarray, "example 32 32 3"]
    labels: Int[np.ndarray, " example"]


class Sentences(NamedTuple):
    texts: np.ndarray
    labels: Int[np.ndarray, " example"]


def load_cifar10(data_dir: Path) -> tuple[Images, Images]:
    """The training files that are there, and the test file."""
    folder = data_dir / "cifar-10-batches-bin"
    training = sorted(folder.glob("data_batch_*.bin")) or [folder / "data_batch_1.bin"]
    train = concatenate([_read_cifar(path) for path in training])
    return train, _read_cifar(folder / "test_batch.bin")


def load_cola(data_dir: Path) -> tuple[Sentences, Sentences]:
    """The training set, and both development sets as one: CoLA's test labels are not public."""
    train, *development = (
        read_cola(data_dir / "cola" / f"{name}.tsv")
        for name in ("in_domain_train", "in_domain_dev", "out_of_domain_dev")
    )
    return train, concatenate(development)


def read_cola(path: Path) -> Sentences:
    """Lines of source, label, original mark and sentence, with no header and no quoting."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise StudyError(f"Cannot read {path} as UTF-8 text: {error}. {_GET_COLA}") from error
    texts, labels = [], []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        fields = [field.strip() for field in line.rstrip().split("\t")]
        if len(fields) != 4 or fields[1] not in ("0", "1"):
            raise StudyError(
                f"{path}, line {number}: expected source, label (0 or 1), mark and sentence, "
                f"separated by tabs; got {line[:80]!r}. {_GET_COLA}"
            )
        labels.append(int(fields[1]))
        texts.append(fields[3])
    if not texts:
        raise StudyError(f"{path} is empty. {_GET_COLA}")
    return Sentences(np.array(texts), np.array(labels, np.int32))


def split(data: PyTree, *sizes: int | None) -> list[PyTree]:
    """Disjoint random parts, the same in every run. One size may be None, for the rest."""
    count = num_examples(data)
    needed = sum(size or 0 for size in sizes)
    if needed + (None in sizes) > count:
        raise StudyError(
            f"This scale needs more than the {count} examples found. Use the full data set, "
            "or a smaller --scale."
        )
    edges = np.cumsum([count - needed if size is None else size for size in sizes])
    parts = np.split(np.random.default_rng(0).permutation(count), edges)[:-1]
    return [take(data, rows) for rows in parts]


def take(data: PyTree, rows: np.ndarray | slice) -> PyTree:
    return jax.tree.map(lambda x: x[rows], data)


def concatenate(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def num_examples(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def fingerprint(data: PyTree) -> str:
    """A short hash, by which a resumed study notices other data."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(data):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]


def _read_cifar(path: Path) -> Images:
    try:
        content = np.fromfile(path, np.uint8)
    except OSError as error:
        raise StudyError(f"Cannot read {path}: {error.strerror}. {_GET_CIFAR}") from error
    labels = content[::_CIFAR_RECORD_BYTES]
    if not content.size or content.size % _CIFAR_RECORD_BYTES or labels.max() >= len(CIFAR_CLASSES):
        raise StudyError(
            f"{path} is damaged: it is not whole records of a label from 0 to 9 and "
            f"3,072 pixel bytes. {_GET_CIFAR}"
        )
    planes = content.reshape(-1, _CIFAR_RECORD_BYTES)[:, 1:].reshape(-1, 3, 32, 32)
    return Images(np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), labels.astype(np.int32))
