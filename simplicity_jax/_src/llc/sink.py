"""Observables that are handed on as they are drawn, and take no room in the record."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jaxtyping import PyTree

from simplicity_jax._src.llc.schedule import Schedule


class Sink(Protocol):
    def open(
        self, schedule: Schedule, num_chains: int, run: str | None, reached: Sequence[int]
    ) -> bool:
        """Whether the draws are all there that came before the steps `reached`.

        `run` names a run that has checkpoints, and `reached` has a step for each chain in the one
        that it resumes. Where draws are missing, the caller starts the chains again.
        """

    def write(self, chain: int, draw: int, values: dict[str, PyTree]) -> None:
        """A resumed run writes again what came after its checkpoint."""


class Streamed(dict[str, Callable[[Any], Any]]):
    """`observables` for `estimate_llc`, with where their draws go."""

    def __init__(self, observables: Mapping[str, Callable[[Any], Any]], sink: Sink) -> None:
        super().__init__(observables)
        self.sink = sink
