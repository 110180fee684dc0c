"""What happens to one chain: it starts, steps, adapts and is observed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import Static, like, when
from simplicity_jax._src.core.keys import KeyWords
from simplicity_jax._src.llc.gradients import ADAPT, START, STEP, pair
from simplicity_jax._src.llc.stages import Ask, Stage, Turn
from simplicity_jax._src.llc.target import Answer, Target
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.packing import PACKED
from simplicity_jax._src.samplers.base import Sampler

_RELEASED_AT = 0.35  # share of burn-in
READS = "target", "team", "walkers"


class Team(struct.PyTreeNode):
    """What chains of one kind share."""

    key: KeyWords
    sampler: Sampler
    observables: dict[str, jax.tree_util.Partial]
    lengths: Static | None  # burn_in and num_steps, for a sampler that needs them as integers
    # JAX 0.10 takes two dataclasses of one shape for equal, and can run one's program on the other.
    sampler_type: type = struct.field(pytree_node=False)


class Walker(NamedTuple):
    position: Weights | Any
    state: PyTree
    spent: Scalar  # gradients that the sampler took for itself


class LocalView:
    """The `Local` that samplers get: arrays, from the gradients that the loop has taken."""

    def __init__(self, turn: Turn, target: Target, team: Team, position: Weights) -> None:
        cue, objective, (here, *others) = turn.cue, target.objective, turn.answers
        self._turn, self._target, self.spent = turn, target, 0
        self.step, self.temperature = cue.step, jnp.asarray(cue.temperature, target.nbeta.dtype)
        self.burn_in, self.num_steps = (
            team.lengths.value if team.lengths else (cue.burn_in, cue.num_steps)
        )
        self.nbeta, self.localization = target.nbeta, target.localization
        self.origin, self.mode, self.stiffness = target.origin, target.anchor, target.stiffness
        self.dimension, self.resolution = objective.model.dimension, objective.resolution
        self.parts: Mapping[str, Sequence[int]] = {PACKED: objective.packing.sizes}
        self.inner = target.inner
        self._grip = None if team.sampler.release == 1 else self._extra_localization()
        self.excess, self.loss_gradient = here.excess, here.gradient
        self.gradient = self._force(position, here)
        self.batch_change: Any = self._change(others[-1]) if others else None
        self.probe_change: Any = None

    def gradient_at(self, position: Weights, batch: int = 0) -> Weights:
        if batch not in ((0, 1) if self._turn.is_between_steps else (0,)):
            raise ValueError("batch must be 0 in a sampler's init and step, and 0 or 1 in adapt.")
        target, examples = (
            self._target,
            self._turn.draw.second_batch if batch else self._turn.draw.batch,
        )
        answer = Answer(*target.objective.gradient(position, examples))
        corrected = target.slope is not None and target.corrected.is_on
        self.spent += 1 + corrected

        def correct() -> Weights:
            there = Answer(*target.objective.gradient(target.anchor, examples))
            moved = position, answer.gradient, there
            return pair((target, None), answer.losses, examples, moved)[2]  # type: ignore[no-any-return]

        answer = answer._replace(gradient=when(corrected, correct, lambda: answer.gradient))
        return self._force(position, answer)

    def offset(self, position: Weights, start: Weights) -> Weights:
        return optax.tree.sub(position, start)

    def potential(self, position: Weights) -> Scalar:
        losses = self._target.objective.losses(position, self._turn.draw.batch)
        prior = optax.tree.norm(self.offset(position, self.origin), squared=True)
        rise = (losses - self._turn.answers[0].baseline).mean()
        return self.nbeta * rise + self.localization / 2 * prior

    def with_probe(self, move: Weights) -> "LocalView":
        hold = self.localization + (0 if self._grip is None else self._grip)
        pull = self._change(self._turn.answers[1])
        self.probe_change = optax.tree.add_scale(pull, hold, self._target.masked(move))
        return self

    def _change(self, answer: Answer) -> Weights:
        return optax.tree.scale(self.nbeta, optax.tree.sub(answer.gradient, self.loss_gradient))

    def _force(self, position: Weights, answer: Answer) -> Weights:
        gradient = self._target.with_prior(position, answer.gradient)
        if self._grip is None:
            return gradient
        # Were it the offset that samplers take too, XLA would keep a copy of it for them.
        return optax.tree.add_scale(gradient, -self._grip, self.offset(self.mode, position))

    def _extra_localization(self) -> Scalar:
        """A chain comes down a ladder of gamma, from `release` times the true one."""
        steps = _RELEASED_AT * self.burn_in
        left = jnp.maximum(steps - self.step, 0) / jnp.maximum(steps, 1)
        return (self.localization * (self._turn.cue.release**left - 1)).astype(self.nbeta.dtype)


def _start(turn: Turn, target: Target, team: Team) -> tuple[Walker, None]:
    local = LocalView(turn, target, team, target.anchor)
    # Python numbers in a state would change type after one step, and compile everything twice.
    state = jax.tree.map(
        lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x,
        team.sampler.init(turn.key, target.anchor, local),
    )
    return Walker(target.anchor, state, jnp.asarray(local.spent, jnp.int32)), None


def _step(turn: Turn, target: Target, team: Team, walker: Walker) -> tuple[Walker, PyTree]:
    local, (here,) = LocalView(turn, target, team, walker.position), turn.answers
    position, state = team.sampler.step(turn.key, walker.position, walker.state, local)
    moved = Walker(target.masked(position, target.origin), state, walker.spent + local.spent)
    baseline = here.baseline.mean().astype(target.nbeta.dtype)
    return like(walker, moved), {"excess": here.excess, "baseline": baseline}


def _probe(turn: Turn, target: Target, team: Team, walker: Walker) -> Weights:
    local = LocalView(turn, target, team, walker.position)
    offset = team.sampler.probe(walker.position, walker.state, local)
    return like(walker.position, optax.tree.add(walker.position, offset))


def _adapt(turn: Turn, target: Target, team: Team, walker: Walker) -> tuple[Walker, None]:
    local = LocalView(turn._replace(is_between_steps=True), target, team, walker.position)
    if team.sampler.probes:
        local = local.with_probe(team.sampler.probe(walker.position, walker.state, local))
    state = team.sampler.adapt(turn.key, walker.position, walker.state, local)
    return like(walker, Walker(walker.position, state, walker.spent + local.spent)), None


def _observe(turn: Turn, target: Target, team: Team, walker: Walker) -> tuple[None, PyTree]:
    observe = target.objective.observe
    return None, {name: observe(fn, walker.position) for name, fn in team.observables.items()}


def _report(turn: Turn, target: Target, team: Team, walker: Walker) -> tuple[None, PyTree]:
    report = {name: jnp.asarray(x) for name, x in team.sampler.report(walker.state).items()}
    spent = walker.spent + report.pop("gradient_evaluations", 0)
    return None, report | {"gradient_evaluations": spent}


def of_chains(then: Any, *asks: Ask, **options: Any) -> Stage:
    return Stage(then, asks, READS, of_chains=True)._replace(**options)


HERE, AGAIN = Ask(paired=True), Ask(second_batch=True, paired=True)
ROUGHLY_HERE = HERE._replace(coarse=True)
_REWRITES: Any = {"owns": "walkers", "frequent": True}

BEGIN = of_chains(_start, Ask("anchor", paired=True), reads=READS[:2], owns="walkers", stream=START)
MOVE = of_chains(_step, ROUGHLY_HERE, moves=True, stream=STEP, log="trace", **_REWRITES)
RETUNE = of_chains(_adapt, HERE, stream=ADAPT, **_REWRITES)
# The last ask is made with the most answers in memory, so it is one that needs no new position.
PROBE_AND_RETUNE = RETUNE._replace(asks=(HERE, Ask(_probe, paired=True), AGAIN))
OBSERVE = of_chains(_observe, log="observables")
OBSERVE_ANCHOR = OBSERVE._replace(log="at_baseline")
REPORT = of_chains(_report, log="tuned")
