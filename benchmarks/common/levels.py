"""Numbered levels of xminigrid's FourRooms (Nikulin et al., 2023), many at a time."""

import jax
import jax.numpy as jnp
import xminigrid
from jaxtyping import Array, Float, Int, PRNGKeyArray
from xminigrid.core.constants import Tiles
from xminigrid.types import TimeStep

NUM_ACTIONS = 3  # forward and the two turns; FourRooms has nothing to pick up or open
Views = Float[Array, "*batch side side 2"]


class Levels:
    """A level's number fixes its doors, its goal and where the agent starts."""

    def __init__(self, side: int, view: int, max_steps: int) -> None:
        self.max_steps = max_steps
        self.environment, self.params = xminigrid.make(
            "MiniGrid-FourRooms", height=side, width=side, view_size=view, max_steps=max_steps
        )
        self.generate = jax.jit(jax.vmap(self._generate))

    def _generate(self, number: Int[Array, ""]) -> TimeStep:
        return self.environment.reset(self.params, jax.random.PRNGKey(number))

    def step(self, timesteps: TimeStep, actions: Int[Array, " batch"]) -> TimeStep:
        return jax.vmap(self.environment.step, (None, 0, 0))(self.params, timesteps, actions)


def observe(timesteps: TimeStep) -> Views:
    """The agent's view as a plane of walls and one of the goal, which can be interpolated."""
    tiles = jnp.asarray(timesteps.observation)[..., 0]
    return jnp.stack([tiles == Tiles.WALL, tiles == Tiles.GOAL], axis=-1).astype(jnp.float32)


def draw(key: PRNGKeyArray, starts: TimeStep, count: int) -> TimeStep:
    rows = jax.random.randint(key, (count,), 0, len(starts.reward))
    return jax.tree.map(lambda x: x[rows], starts)


def restart_finished(key: PRNGKeyArray, timesteps: TimeStep, starts: TimeStep) -> TimeStep:
    fresh = draw(key, starts, len(timesteps.reward))
    choose = jax.vmap(jnp.where)
    return jax.tree.map(lambda new, old: choose(timesteps.last(), new, old), fresh, timesteps)
