"""PPO (Schulman et al., 2017) on a fixed set of levels, with the ED penalty on the actor."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from xminigrid.types import TimeStep

from benchmarks.common.comparison import (
    Method,
    Scale,
    compare,
    comparison_command_line,
    methods_table,
    plot_methods,
)
from benchmarks.common.levels import NUM_ACTIONS, Levels, Views, draw, observe, restart_finished
from benchmarks.common.models import ActorCritic
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale
from benchmarks.common.tables import Table
from benchmarks.common.training import Scalar, State, Training, descend, loss_and_gradient
from benchmarks.common.verdicts import gains_table
from simplicity_jax import degree_penalty, sine_ramp

ENTROPY_BONUS = 0.01
CLIP = 0.2
GAE_DECAY = 0.95
FIRST_VALIDATION_LEVEL, FIRST_TEST_LEVEL = 1_000_000, 2_000_000
METHODS = {
    "plain": Method("PPO", "entropy bonus", (ENTROPY_BONUS, 0.03, 0.003)),
    "ed": Method("PPO with ED", "weight", (0.03, 0.1, 0.01)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOScale(Scale):
    side: int
    view: int
    max_steps: int
    train_levels: int
    evaluation_levels: int
    channels: tuple[int, ...]
    widths: tuple[int, ...]
    iterations: int
    environments: int
    horizon: int
    epochs: int
    minibatches: int
    learning_rate: float
    discount: float
    micro_batches: int = 1


SCALES = {
    "smoke": PPOScale(
        side=7, view=5, max_steps=10, train_levels=16, evaluation_levels=16, channels=(),
        widths=(16,), iterations=3, environments=8, horizon=8, epochs=1, minibatches=2,
        learning_rate=3e-3, discount=0.95, seeds=(1, 2), num_candidates=2, widenings=0,
    ),
    "cpu": PPOScale(
        side=11, view=11, max_steps=50, train_levels=100, evaluation_levels=2000, channels=(),
        widths=(64, 64), iterations=400, environments=128, horizon=16, epochs=3, minibatches=4,
        learning_rate=3e-3, discount=0.95, seeds=tuple(range(4, 14)),
    ),
    "paper": PPOScale(
        side=19, view=15, max_steps=100, train_levels=200, evaluation_levels=1000,
        channels=(16, 32, 32), widths=(256,), iterations=1526, environments=64, horizon=256,
        epochs=3, minibatches=8, learning_rate=5e-4, discount=0.999, micro_batches=4,
    ),
}  # fmt: skip


class Experience(NamedTuple):
    views: Views
    actions: Int[Array, "*batch"]
    log_probabilities: Float[Array, "*batch"]
    advantages: Float[Array, "*batch"]
    returns: Float[Array, "*batch"]


def estimate_advantages(
    rewards: Float[Array, "time environment"],
    finished: Bool[Array, "time environment"],
    values: Float[Array, "time+1 environment"],
    discount: float,
) -> Float[Array, "time environment"]:
    """Generalised advantage estimation. Running out of time ends an episode like any failure."""
    carried = discount * ~finished
    errors = rewards + carried * values[1:] - values[:-1]

    def earlier(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + GAE_DECAY * now[1] * later
        return advantage, advantage

    return jax.lax.scan(earlier, jnp.zeros_like(errors[0]), (errors, carried), reverse=True)[1]


def log_probability(logits: Float[Array, "... action"], actions: Int[Array, "..."]) -> Array:
    return -optax.softmax_cross_entropy_with_integer_labels(logits, actions)


class PPOExperiment:
    def __init__(self, scale: PPOScale) -> None:
        self.scale, self.levels = scale, Levels(scale.side, scale.view, scale.max_steps)
        self.model = ActorCritic(NUM_ACTIONS, scale.channels, scale.widths)
        self.train_starts = self.levels.generate(np.arange(scale.train_levels))
        updates = scale.iterations * scale.epochs * scale.minibatches
        rate = optax.linear_schedule(scale.learning_rate, 0, updates)
        self.optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    def forward(self, params: PyTree, views: Views) -> Any:
        return self.model.apply(params, views)

    def policy(self, params: PyTree, views: Views) -> Float[Array, "batch action"]:
        return jax.nn.softmax(self.forward(params, views)[0])

    @functools.partial(jax.jit, static_argnums=0)
    def initialize(self, key: PRNGKeyArray) -> State:
        level_key, model_key = jax.random.split(key)
        timesteps = draw(level_key, self.train_starts, self.scale.environments)
        params = self.model.init(model_key, observe(timesteps))
        return State(params, self.optimizer.init(params), timesteps)

    def start(self, method: str, setting: float, seed: int) -> Training:
        scale = self.scale
        first_key, run_key = jax.random.split(jax.random.key(seed))

        def advance(state: State, iteration: int) -> tuple[State, Scalar]:
            keys = list(jax.random.split(jax.random.fold_in(run_key, iteration), 2))
            timesteps, experience = self.collect(state.params, state.environment, keys[0])
            state = state._replace(environment=None)
            shuffler = np.random.default_rng((seed, iteration))
            # A loop on the host: on CPU, a convolution's gradient is far slower inside a scan.
            for _ in range(scale.epochs):
                order = shuffler.permutation(scale.environments * scale.horizon)
                for rows in np.array_split(order, scale.minibatches):
                    state, keys[1], loss = self.update(
                        method, setting, state, keys[1], iteration, experience, rows
                    )
            return state._replace(environment=timesteps), loss

        return Training(self.initialize(first_key), advance, scale.iterations)

    @functools.partial(jax.jit, static_argnums=0)
    def collect(
        self, params: PyTree, timesteps: TimeStep, key: PRNGKeyArray
    ) -> tuple[TimeStep, Experience]:
        def act(before: TimeStep, key: PRNGKeyArray) -> tuple[TimeStep, Any]:
            action_key, restart_key = jax.random.split(key)
            views = observe(before)
            logits, values = self.forward(params, views)
            actions = jax.random.categorical(action_key, logits)
            after = self.levels.step(before, actions)
            chosen = log_probability(logits, actions)
            record = (views, actions, chosen, values, after.reward, after.last())
            return restart_finished(restart_key, after, self.train_starts), record

        timesteps, (views, actions, chosen, values, rewards, finished) = jax.lax.scan(
            act, timesteps, jax.random.split(key, self.scale.horizon)
        )
        values = jnp.concatenate([values, self.forward(params, observe(timesteps))[1][None]])
        advantages = estimate_advantages(rewards, finished, values, self.scale.discount)
        standardized = jax.nn.standardize(advantages, axis=(0, 1), epsilon=1e-8)
        experience = Experience(views, actions, chosen, standardized, advantages + values[:-1])
        return timesteps, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), experience)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def update(
        self,
        method: str,
        setting: float,
        state: State,
        key: PRNGKeyArray,
        iteration: int,
        experience: Experience,
        rows: Int[Array, " batch"],
    ) -> tuple[State, PRNGKeyArray, Scalar]:
        def loss_fn(params: PyTree, key: PRNGKeyArray, batch: Experience) -> Scalar:
            logits, values = self.forward(params, batch.views)
            ratio = jnp.exp(log_probability(logits, batch.actions) - batch.log_probabilities)
            clipped = jnp.clip(ratio, 1 - CLIP, 1 + CLIP)
            gain = jnp.minimum(ratio * batch.advantages, clipped * batch.advantages)
            entropy = optax.softmax_cross_entropy(logits, jax.nn.softmax(logits))
            bonus = setting if method == "plain" else ENTROPY_BONUS
            loss = jnp.mean(optax.l2_loss(values, batch.returns) - gain - bonus * entropy)
            if method == "plain":
                return loss
            weight = sine_ramp(setting, self.scale.iterations // 3)(iteration)
            return loss + weight * degree_penalty(key, self.policy, params, batch.views)

        key, loss_key = jax.random.split(key)
        batch = jax.tree.map(lambda x: x[rows], experience)
        loss, gradient = loss_and_gradient(
            loss_fn, state.params, loss_key, batch, self.scale.micro_batches
        )
        return descend(self.optimizer, state, gradient), key, loss

    @functools.partial(jax.jit, static_argnums=0)
    def play(self, params: PyTree, starts: TimeStep) -> Float[Array, " level"]:
        """The return of one episode on each level, with actions sampled from the policy."""

        def act(before: TimeStep, key: PRNGKeyArray) -> tuple[TimeStep, Array]:
            actions = jax.random.categorical(key, self.forward(params, observe(before))[0])
            after = self.levels.step(before, actions)
            return after, after.reward

        keys = jax.random.split(jax.random.key(0), self.scale.max_steps)
        # Only the goal pays, and less with every step, so the first payment is the largest.
        return jax.lax.scan(act, starts, keys)[1].max(axis=0)

    def returns_on(self, numbers: Int[np.ndarray, " level"], params: PyTree) -> np.ndarray:
        return np.asarray(self.play(params, self.levels.generate(numbers)))

    def validate(self, params: PyTree) -> float:
        numbers = FIRST_VALIDATION_LEVEL + np.arange(self.scale.evaluation_levels)
        return float(self.returns_on(numbers, params).mean())

    def test(self, params: PyTree) -> Metrics:
        numbers = np.arange(self.scale.evaluation_levels)
        unseen = self.returns_on(FIRST_TEST_LEVEL + numbers, params)
        seen = self.returns_on(numbers % self.scale.train_levels, params)
        return {
            "return": float(unseen.mean()),
            "train_return": float(seen.mean()),
            "solved": float((unseen > 0).mean()),
        }


def tables(results: Results) -> dict[str, Table]:
    columns = {
        "return": ("Return, unseen levels", 3),
        "train_return": ("Return, training levels", 3),
    }
    gains = gains_table(results, [("ed", "plain")], "return", worthwhile=0.02, places=3)
    return {"penalty-ppo": methods_table(results, columns), "penalty-ppo-gains": gains}


AXES = {"return": "Return on unseen levels", "train_return": "Return on training levels"}
REPORTS = [Report("penalty-ppo", tables, functools.partial(plot_methods, AXES))]


def main(argv: Sequence[str]) -> None:
    arguments = comparison_command_line("penalty-ppo", __doc__, SCALES, METHODS).parse_args(argv)
    scale = chosen_scale(arguments, SCALES)
    study = Study(REPORTS[0], arguments, scale, "MiniGrid-FourRooms")
    compare(study, PPOExperiment(scale), METHODS, arguments.methods)
