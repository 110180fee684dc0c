"""The training step that the penalty's studies of classifiers share."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import PRNGKeyArray, PyTree

from benchmarks.common.comparison import Scale
from benchmarks.common.data import num_examples
from benchmarks.common.training import (
    Scalar,
    State,
    Training,
    descend,
    loss_and_gradient,
    on_batches,
)
from simplicity_jax import sine_ramp


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupervisedScale(Scale):
    train_size: int | None  # None for all but the validation split
    validation_size: int
    epochs: int
    batch_size: int
    learning_rate: float
    micro_batches: int = 1


class Supervised(abc.ABC):
    """`frozen` holds the weights that are not trained, as an argument and not a constant."""

    def __init__(self, scale: SupervisedScale, train_set: PyTree, frozen: PyTree) -> None:
        self.batch_size, self.micro_batches = scale.batch_size, scale.micro_batches
        self.train_set, self.frozen = train_set, jax.device_put(frozen)
        self.num_steps = scale.epochs * (num_examples(train_set) // scale.batch_size)

    @abc.abstractmethod
    def initialize(self, key: PRNGKeyArray) -> PyTree:
        """New arrays of the weights that are trained."""

    @abc.abstractmethod
    def optimizer(self, method: str, setting: float) -> optax.GradientTransformation: ...

    @abc.abstractmethod
    def prepare(self, key: PRNGKeyArray, batch: PyTree) -> PyTree:
        """Inputs and target rows, from stored examples."""

    @abc.abstractmethod
    def loss(
        self,
        method: str,
        setting: float,
        step: int,
        params: PyTree,
        key: PRNGKeyArray,
        batch: PyTree,
    ) -> Scalar: ...

    def feed(self, step_fn: Callable[..., Any], seed: int) -> Callable[[State, int], Any]:
        return on_batches(step_fn, self.train_set, self.batch_size, seed)

    def penalty_weight(self, peak: float, step: int) -> Any:
        return sine_ramp(peak, self.num_steps // 3)(step)

    def start(self, method: str, setting: float, seed: int) -> Training:
        params = self.initialize(jax.random.key(seed))
        state = State(params, self.optimizer(method, setting).init(params))
        step_fn = functools.partial(self._step, method, setting, self.frozen)
        return Training(state, self.feed(step_fn, seed), self.num_steps)

    @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
    def _step(
        self,
        method: str,
        setting: float,
        frozen: PyTree,
        state: State,
        key: PRNGKeyArray,
        step: int,
        batch: PyTree,
    ) -> tuple[State, Scalar]:
        batch_key, loss_key = jax.random.split(jax.random.fold_in(key, step))
        both = functools.partial(
            loss_and_gradient,
            lambda params, *rest: self.loss(method, setting, step, frozen | params, *rest),
            key=loss_key,
            batch=self.prepare(batch_key, batch),
            micro_batches=self.micro_batches,
        )
        loss, gradient = both(state.params)
        optimizer = self.optimizer(method, setting)
        return descend(optimizer, state, gradient, grad_fn=lambda params, _: both(params)[1]), loss
