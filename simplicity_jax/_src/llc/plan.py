"""Every choice of a run, made once, and the tape that follows from them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from simplicity_jax._src.core.checks import check_choice, check_count, check_positive
from simplicity_jax._src.core.control import Static, Switch, is_traced, vary_like
from simplicity_jax._src.core.keys import check_key, derive_keys
from simplicity_jax._src.llc import arguments
from simplicity_jax._src.llc.chains import REPORT, Team
from simplicity_jax._src.llc.layout import Layout, choose_layout
from simplicity_jax._src.llc.localization import read_localization
from simplicity_jax._src.llc.preparation import ladder, mode, scouts, sizes
from simplicity_jax._src.llc.preparation.passes import Pass, plan_pass
from simplicity_jax._src.llc.preparation.precision import try_tensor_cores
from simplicity_jax._src.llc.preparation.prior import ADD_PAIR
from simplicity_jax._src.llc.preparation.stiffness import find_stiffness
from simplicity_jax._src.llc.preparation.survey import ADD_FALL, EXAMINE_ARRAY, GLANCE, new_survey
from simplicity_jax._src.llc.schedule import Schedule
from simplicity_jax._src.llc.stages import Cue, State, Tape, repeat, section
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.data import Batch, Feed, fill, open_data
from simplicity_jax._src.objective.objective import Objective
from simplicity_jax._src.objective.weighing import weigh

_MOST_BATCHES, _EXAMPLES_FOR_FALL, _STEPS_PER_BATCH = 8, 2048, 400  # on which L(0) is taken
_STEPS_PER_PAIR = 32  # of draws from the localization


@dataclasses.dataclass(frozen=True)
class Plan:
    objective: Objective
    feed: Feed
    first_batch: Batch
    team: Team
    layout: Layout
    schedule: Schedule
    passes: Pass
    num_chains: int
    nbeta: Any
    localization: Any  # its strength; None to choose one
    relative: Any  # False, True, or a traced choice
    baseline: str
    control_variates: bool | None  # None: where batches differ
    may_correct: bool
    tries_tensor_cores: bool
    traced: bool
    matters_from: float = sizes.MATTERS_FROM

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that are never traced, which a result keeps as plain values."""
        objective, schedule, sampler = self.objective, self.schedule, self.team.sampler
        arithmetic, numbers = objective.arithmetic, arguments.numbers(sampler)
        return {
            "sampler": type(sampler).__name__,
            "baseline": self.baseline,
            "n": objective.data.n,
            "batch_size": objective.data.batch_size,
            "num_chains": self.num_chains,
            "num_steps": schedule.num_steps,
            "burn_in": schedule.burn_in,
            "thin": schedule.thin,
            "microbatches": arithmetic.microbatches,
            "compute_dtype": arithmetic.compute_dtype and arithmetic.compute_dtype.name,
            "matmul_precision": arithmetic.matmul_precision,
            **({"tolerance": schedule.tolerance} if schedule.tolerance else {}),
            **({"short_run": schedule.short_run} if schedule.short_run else {}),
            **({"relative": True} if self.relative is True else {}),
        } | {
            name: value
            for name, value in vars(sampler).items()
            if name not in numbers and isinstance(value, str | int | float)
        }

    def start(self, walks: bool = False) -> State:
        """With `walks`, the ladder is walked whatever the localization."""
        objective, put = self.objective, self.layout.placement.put
        dtype = jnp.result_type(*objective.origin.values())
        survey = new_survey(
            objective.moving, dtype, self._wishes(dtype), {"shape", *["walk"] * walks}
        )
        survey.gates["relative"] = _as_array(self.relative, np.dtype(bool))
        is_plain = self.relative is False and self.localization is not None
        known: Any = {
            "nbeta": _as_array(self.nbeta, dtype),
            "localization": _as_array(1 if self.localization is None else self.localization, dtype),
            "relative": np.False_,
            "corrected": Switch(np.True_ if self.may_correct else Static(False)),
            "coarse": Switch(np.False_ if self.tries_tensor_cores else Static(False)),
            "tabled": Switch(np.False_),
            "units": None if is_plain else objective.spread(np.ones_like(survey.forceless, dtype)),
        }
        # The weights are on their devices already, and join the target below.
        target = Target(**known | dict.fromkeys(("problem", "origin", "anchor")))
        teams = {"team": self.team, "scout team": scouts.TEAM}
        state = {"target": target, "survey": survey, "ladder": ladder.new_ladder(dtype)} | teams
        state = put(state if self.traced or self.layout.placement.mesh else jax.device_put(state))
        given = {"problem": objective, "origin": objective.origin, "anchor": objective.origin}
        state["target"] = state["target"].replace(**given)
        return vary_like(state, state) if self.traced else state

    def survey(self) -> Tape:
        """What does not depend on gamma."""
        data, steps = self.objective.data, self.schedule.num_steps
        batches = min(
            _EXAMPLES_FOR_FALL // data.batch_size, steps // _STEPS_PER_BATCH, _MOST_BATCHES
        )
        return [
            repeat(GLANCE),
            repeat(ADD_FALL, 1 if data.whole else max(batches, 2)),
            repeat(EXAMINE_ARRAY, self._num_arrays, "shape"),
            *self.passes.first(self.layout.round_size),
        ]

    def choice(self, walks: bool = False) -> Tape:
        """Of gamma and its units."""
        steps, chooses = self.schedule.num_steps, self.localization is None
        tape = ladder.try_plain(steps, self._stiffness("trial")) if chooses else []
        tape += (
            sizes.to_own_units(self._num_arrays) if chooses or self.relative is not False else []
        )
        return tape + (ladder.walk(steps, self._stiffness("walk")) if chooses or walks else [])

    def preparation(self) -> Tape:
        """All that comes before the chains."""
        steps, tape = self.schedule.num_steps, self.survey() + self.choice()
        tape += [
            repeat(ladder.CHOOSE if self.localization is None else ladder.KEEP),
            repeat(mode.DECIDE),
        ]
        if self.baseline == "mode" or self.team.sampler.uses_stiffness:
            tape += self._stiffness("stiffness")
        if self.baseline == "mode":
            tape += mode.descend(self.passes, self.layout.round_size, steps)
        if self.tries_tensor_cores:
            tape += try_tensor_cores(ladder.rung_steps(steps))
        return [*tape, repeat(ADD_PAIR, max(steps // _STEPS_PER_PAIR, 1), "prior")]

    def cue(self, first_chain: int) -> Cue:
        """For the round that begins with this chain."""
        return Cue(first_chain=first_chain, spread=1, release=self.team.sampler.release)

    def chains(self) -> Tape:
        """Every round, from its start to the last step."""
        rows, sampler = [], self.team.sampler
        for cue in map(self.cue, range(0, self.num_chains, self.layout.round_size)):
            rows += [
                row
                for group in self.schedule.rows(sampler, cue, 0, self.schedule.num_steps)
                for row in group
            ]
            rows.append((REPORT, cue._replace(slot=0)))
        return [section(rows)]

    def _wishes(self, dtype: np.dtype) -> dict[str, Any]:
        """What the preparation is to do, as arrays, so that all plans share its programs."""
        return {
            "must correct": np.bool_(bool(self.control_variates)),
            "exact pass": np.bool_(self.passes.exact),
            "mode": np.bool_(self.baseline == "mode"),
            "stiffness": np.bool_(self.team.sampler.uses_stiffness),
            "weigh chains": np.bool_(self.team.sampler.follows_curvature),
            "matters from": dtype.type(self.matters_from),
        }

    @property
    def _num_arrays(self) -> int:
        return len(self.objective.origin) + max(len(self.objective.packing.names) - 1, 0)

    def _stiffness(self, gate: str) -> Tape:
        return find_stiffness(optax.tree.size(self.objective.origin), self.schedule.num_steps, gate)


def make_plan(key: Any, loss_fn: Any, params: Any, data: Any, options: Mapping[str, Any]) -> Plan:
    """`options` are those of `estimate_llc`, all of them."""
    key, sampler = check_key(key), arguments.read_sampler(options["sampler"])
    watched = arguments.read_observables(options["observables"])
    schedule = arguments.read_schedule(options, watched, sampler)
    check_choice("baseline", baseline := options["baseline"] or "mode", ("mode", "start"))
    check_choice("control_variates", asked := options["control_variates"], (None, True, False))
    check_choice("driver", driver := options["driver"], ("auto", "scan", "host"))
    at_once = options["chains_at_once"]
    at_once = at_once if at_once is None else check_count("chains_at_once", at_once)
    gamma, relative = read_localization(options["localization"])
    gamma = gamma if gamma is None else check_positive("localization", gamma, allow_zero=True)
    opened, feed = open_data(data, options["n"], options["batch_size"], sampler.full_batch)
    nbeta = arguments.read_nbeta(options["nbeta"], opened.n)
    traced = is_traced(
        key, loss_fn, params, opened, options["mask"], sampler, watched, nbeta, gamma
    )
    if traced and (feed is not None or options["checkpoint_dir"] is not None or driver == "host"):
        raise ValueError(
            "A host source of data, checkpoint_dir and driver='host' need a direct call. "
            "Call estimate_llc outside jit, vmap and pmap; it compiles its own steps."
        )

    chain_key, batch_key = derive_keys(key)
    objective, placement = arguments.read_objective(loss_fn, params, opened, options)
    batch = fill(feed, arguments.first_batch(batch_key, objective.data))
    if options["batch_size"] is None and opened.indexed and not sampler.full_batch:
        objective = objective.with_affordable_batch(batch)
        batch = fill(feed, arguments.first_batch(batch_key, objective.data))
    objective, num_chains = weigh(objective, feed, batch), int(options["num_chains"])
    cost, num_losses, _ = objective.survey(batch)
    if not hasattr(options["observables"], "sink"):
        arguments.check_draws(objective, watched, schedule, num_chains)
    lengths = Static((schedule.burn_in, schedule.num_steps)) if sampler.static_lengths else None
    passes = plan_pass(objective.data, num_losses, schedule.num_steps, nbeta)
    is_preferred = baseline == "mode" or (sampler.prefers_control_variates and passes.exact)
    may_correct = bool(is_preferred if asked is None else asked) and not objective.data.whole
    driver = "host" if feed else driver
    layout = choose_layout(objective, cost, placement, driver, at_once, num_chains)
    is_free = options["matmul_precision"] == "auto" and options["compute_dtype"] is None
    tries_tensor_cores = is_free and layout.has_tensor_cores
    return Plan(
        objective,
        feed,
        batch,
        Team(chain_key, sampler, watched, lengths, type(sampler)),
        layout,
        dataclasses.replace(schedule, looks_twice=tries_tensor_cores),
        passes,
        num_chains,
        nbeta,
        gamma,
        relative,
        baseline,
        asked,
        may_correct,
        tries_tensor_cores,
        traced,
    )


def _as_array(value: Any, dtype: np.dtype) -> Any:
    return value.astype(dtype) if isinstance(value, jax.Array) else dtype.type(value)
