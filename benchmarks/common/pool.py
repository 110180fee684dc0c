"""Pools of CIFAR-10 classifiers that differ only in how they were optimised."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from benchmarks.common.data import Images
from benchmarks.common.images import Pictures, standardize
from benchmarks.common.models import ResNet
from benchmarks.common.study import Metrics
from benchmarks.common.training import (
    Scalar,
    State,
    Training,
    accuracy,
    adamw,
    descend,
    on_batches,
    predict,
    sgd,
)


class Recipe(NamedTuple):
    learning_rate: float
    batch_size: int
    momentum: float = 0.9  # of SGD
    weight_decay: float = 0.0

    @property
    def name(self) -> str:
        return "lr{}-batch{}-momentum{}-decay{}".format(*self)


class Pool:
    """A ResNet is trained by SGD and a ViT by AdamW, with no augmentation, so that both can fit."""

    def __init__(self, model: nn.Module, epochs: int, train: Images, test: Images) -> None:
        self.model, self.epochs = model, epochs
        self.train_set, self.test_set = (
            Images(np.asarray(standardize(part.pixels)), part.labels) for part in (train, test)
        )

    def start(self, recipe: Recipe, seed: int) -> Training:
        variables = self._initialize(jax.random.key(seed))
        state = State(variables, self._optimizer(recipe).init(variables["params"]))
        step_fn = functools.partial(self._step, recipe.batch_size, recipe)
        advance = on_batches(step_fn, self.train_set, recipe.batch_size, seed)
        return Training(state, advance, self._num_steps(recipe.batch_size))

    def logits(self, variables: PyTree, images: Pictures | np.ndarray) -> Any:
        return self.model.apply(variables, images)

    def probabilities(self, variables: PyTree, images: Pictures) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.logits(variables, images))

    def losses(self, variables: PyTree, batch: Images) -> Float[Array, " batch"]:
        logits = self.logits(variables, batch.pixels)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)

    def scores(self, variables: PyTree) -> Metrics:
        found = {}
        for name, data in (("train", self.train_set), ("test", self.test_set)):
            logits = predict(functools.partial(self._compiled_logits, variables), data.pixels)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.labels)
            found[f"{name}_loss"] = float(losses.mean())
            found[f"{name}_accuracy"] = accuracy(logits, data.labels)
        return found

    _compiled_logits = jax.jit(logits, static_argnums=0)

    @functools.partial(jax.jit, static_argnums=0)
    def _initialize(self, key: PRNGKeyArray) -> PyTree:
        return self.model.init(key, self.train_set.pixels[:1])

    def _num_steps(self, batch_size: int) -> int:
        return self.epochs * (len(self.train_set.labels) // batch_size)

    def _optimizer(self, recipe: Recipe) -> optax.GradientTransformation:
        num_steps = self._num_steps(recipe.batch_size)
        if isinstance(self.model, ResNet):
            return sgd(recipe.learning_rate, num_steps, recipe.weight_decay, recipe.momentum)
        return adamw(recipe.learning_rate, num_steps, recipe.weight_decay)

    @functools.partial(jax.jit, static_argnums=(0, 1))  # one program for each batch size
    def _step(
        self,
        batch_size: int,
        recipe: Recipe,
        state: State,
        key: PRNGKeyArray,
        step: int,
        batch: Images,
    ) -> tuple[State, Scalar]:
        mode: Any = {"train": True} if isinstance(self.model, ResNet) else {}

        def loss_fn(params: PyTree) -> tuple[Scalar, PyTree]:
            variables = state.params | {"params": params}
            logits, statistics = self.model.apply(
                variables, batch.pixels, mutable="batch_stats", **mode
            )
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
            return losses.mean(), statistics

        params = state.params["params"]
        (loss, statistics), gradient = jax.value_and_grad(loss_fn, has_aux=True)(params)
        optimizer = self._optimizer(recipe._replace(batch_size=batch_size))
        moved = descend(optimizer, state._replace(params=params), gradient)
        return moved._replace(params=statistics | {"params": moved.params}), loss
