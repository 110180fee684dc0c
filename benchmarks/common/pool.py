"""Pools of CIFAR-10 classifiers that differ only in how they were optimised."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from benchmarks.common import llcs
from benchmarks.common.data import Images
from benchmarks.common.images import Pictures, standardize
from benchmarks.common.models import ResNet
from benchmarks.common.study import Metrics, Study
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

FITTED = 99  # training accuracy, in percent


class Recipe(NamedTuple):
    learning_rate: float
    batch_size: int
    momentum: float = 0.9  # of SGD
    weight_decay: float = 0.0

    @property
    def name(self) -> str:
        return "lr{}-batch{}-momentum{}-decay{}".format(*self)


class Member(NamedTuple):
    name: str
    variables: PyTree
    record: Metrics  # its recipe, seed, epochs and scores

    @property
    def diverged(self) -> bool:
        return self.record["train_accuracy"] is None


class Pool:
    """A ResNet is trained by SGD and a ViT by AdamW, with no augmentation, so that both can fit."""

    def __init__(self, model: nn.Module, train: Images, test: Images) -> None:
        self.model = model
        self.train_set, self.test_set = (
            Images(np.asarray(standardize(part.pixels)), part.labels) for part in (train, test)
        )

    def member(self, study: Study, recipe: Recipe, seed: int, epochs: Sequence[int]) -> Member:
        """Trained from the start for each number of `epochs` in turn, until it fits its data."""

        def score(variables: PyTree, data: Images, split: str, name: str) -> Metrics:
            found = study.store.once(f"scores/{name}-{split}", self.scores, variables, data)
            return {f"{split}_{kind}": value for kind, value in found.items()}

        name = f"{type(self.model).__name__}-{recipe.name}-seed{seed}"
        for count in epochs:
            attempt = f"{name}-epochs{count}"
            variables = study.train_once(f"models/{attempt}", self.start(recipe, seed, count))
            seen = score(variables, self.train_set, "train", attempt)
            if seen["train_accuracy"] is None or seen["train_accuracy"] >= FITTED:
                break
        record = recipe._asdict() | {"seed": seed, "epochs": count} | seen
        return Member(name, variables, record | score(variables, self.test_set, "test", attempt))

    def llcs(self, study: Study, members: Sequence[Member]) -> tuple[Metrics, dict[str, Metrics]]:
        """Their one setting, and by name a record for each member that did not diverge."""
        models = {member.name: member.variables for member in members if not member.diverged}
        name = type(self.model).__name__
        return llcs.estimate_all(study, name, self.losses, models, self.train_set)

    def start(self, recipe: Recipe, seed: int, epochs: int) -> Training:
        num_steps = epochs * (len(self.train_set.labels) // recipe.batch_size)
        variables = self._initialize(jax.random.key(seed))
        state = State(variables, self._optimizer(recipe, num_steps).init(variables["params"]))
        step_fn = functools.partial(self._step, num_steps, recipe)
        advance = on_batches(step_fn, self.train_set, recipe.batch_size, seed)
        return Training(state, advance, num_steps)

    def logits(self, variables: PyTree, images: Pictures | np.ndarray) -> Any:
        return self.model.apply(variables, images)

    def probabilities(self, variables: PyTree, images: Pictures) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.logits(variables, images))

    def losses(self, variables: PyTree, batch: Images) -> Float[Array, " batch"]:
        logits = self.logits(variables, batch.pixels)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)

    def scores(self, variables: PyTree, data: Images) -> Metrics:
        logits = predict(functools.partial(self._compiled_logits, variables), data.pixels)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.labels)
        return {"loss": float(losses.mean()), "accuracy": accuracy(logits, data.labels)}

    _compiled_logits = jax.jit(logits, static_argnums=0)

    @functools.partial(jax.jit, static_argnums=0)
    def _initialize(self, key: PRNGKeyArray) -> PyTree:
        return self.model.init(key, self.train_set.pixels[:1])

    def _optimizer(self, recipe: Recipe, num_steps: int) -> optax.GradientTransformation:
        if isinstance(self.model, ResNet):
            return sgd(recipe.learning_rate, num_steps, recipe.weight_decay, recipe.momentum)
        return adamw(recipe.learning_rate, num_steps, recipe.weight_decay)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _step(
        self,
        num_steps: int,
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
        optimizer = self._optimizer(recipe, num_steps)
        moved = descend(optimizer, state._replace(params=params), gradient)
        return moved._replace(params=statistics | {"params": moved.params}), loss
