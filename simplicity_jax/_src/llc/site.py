"""One model with its loss and data, on which runs are made at one gamma or several."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import update_if
from simplicity_jax._src.llc.drive import Progress, Run, Sink
from simplicity_jax._src.llc.judging.reading import read
from simplicity_jax._src.llc.judging.summary import Facts
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.schedule import DEFAULT_TOLERANCE, Schedule
from simplicity_jax._src.llc.survey import Sizes, Survey
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import NO_GRADIENT, NON_FINITE_LOSS, Objective
from simplicity_jax._src.samplers.adaptive import Adaptive


class Setting(NamedTuple):
    gamma: Scalar
    relative: Bool[Array, ""]
    sizes: Sizes  # the units that gamma is in; ones unless it is relative
    spent: Any = 0  # gradients, before the run
    mode_stderr: Any = 0.0  # of nbeta L at a mode that was found before the run


class Site:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.xp = plan, jnp if plan.traced else np
        self.dtype = jnp.result_type(*plan.objective.origin.values())
        self._ones = cast(Sizes, np.ones(len(plan.objective.moving), self.dtype))
        self.survey = Survey(plan, self.objective_in(self._ones))
        self.fall = self.survey.fall()
        if not plan.traced and np.isnan(self.fall):
            raise ValueError(NON_FINITE_LOSS)

    @functools.cached_property
    def scale_free(self) -> Bool[Array, ""]:
        """The loss is quadratic in each array, so its minimum reaches any distance."""
        return self.survey.is_quadratic_in_each_array()

    def sizes(self, are_needed: Any = True) -> Sizes:
        if not self.plan.traced:
            return self._own_sizes if are_needed else self._ones
        return update_if(are_needed, lambda _: self.survey.own_sizes(self.fall), self._ones)  # type: ignore[no-any-return]

    def sizes_of(self, units: dict[str, Any]) -> Sizes:
        objective = self.plan.objective
        units = jax.tree.map(lambda x, w: jnp.broadcast_to(x, w.shape), units, objective.origin)
        return jax.device_get(objective.means(units))  # type: ignore[no-any-return]

    def setting(self, gamma: Any, relative: Any, sizes: Sizes) -> Setting:
        xp = self.xp
        return Setting(
            xp.asarray(gamma, self.dtype), xp.asarray(relative), xp.where(relative, sizes, 1)
        )

    def objective_in(self, sizes: Sizes) -> Objective:
        """With the weights divided by their arrays' `sizes`, unless gamma is known to be plain."""
        plan, objective = self.plan, self.plan.objective
        if plan.relative is False and plan.localization is not None:
            return objective
        origin, units = plan.layout.call(_in_units, objective.without_loss(), sizes)
        return objective.replace(model=objective.model.replace(weights=origin), units=units)

    def run(self, plan: Plan, setting: Setting, sink: Sink | None = None) -> Run:
        sampler, lengths = plan.sampler, (plan.schedule.burn_in, plan.schedule.num_steps)
        if isinstance(sampler, Adaptive) and plan.tolerance:  # the heat's doubt must fit within it
            sampler = sampler.replace(heat=self.xp.minimum(sampler.heat, plan.tolerance))
        target = Target(
            self.objective_in(setting.sizes),
            self.xp.asarray(plan.nbeta, self.dtype),
            setting.gamma,
            sampler,
            plan.key,
            plan.places,
            np.bool_(bool(plan.observables)),
            type(sampler),
            lengths if sampler.static_lengths else None,
            plan.corrected,
        )
        target = plan.layout.placement.put(target)
        return Run(plan, target, self.survey.extent.dimension, sink)

    def start(self, run: Run) -> Progress:
        """A minimum that reaches any distance cannot be left, so its chains can be annealed.

        They fill its flat directions while the loss hardly binds. Only out there does a product
        of arrays show its singular part.
        """
        if not run.plan.schedule.can_anneal:
            return run.start()
        objective, gamma = run.target.objective, run.target.localization

        def steepness(_: Scalar) -> Scalar:
            survey = Survey(run.plan, objective)
            return run.plan.nbeta * survey.steep_rise(gamma) / survey.extent.dimension  # type: ignore[no-any-return]

        ratio = update_if(self.scale_free & (gamma > 0), steepness, self.xp.ones((), self.dtype))
        # Further out than this, a chain cannot come back down in the weights' precision.
        is_safe = (ratio > 1) & (ratio < 1 / objective.resolution)
        return run.start(clock=run.plan.schedule.annealing(self.xp.where(is_safe, ratio, 1)))

    def find_mode(
        self, setting: Setting, on_block: Callable[..., Any] | None
    ) -> tuple[Weights, Setting]:
        """For a fixed sampler, by a run of the default one."""
        steps = max(self.plan.schedule.num_steps // 2, 40)
        # Control variates centre the chains on it. An observable feels that error, and the LLC not.
        precision = None if self.plan.observables else DEFAULT_TOLERANCE
        schedule = Schedule(steps, steps // 2, None, precision, bool(precision))
        plan = self.plan.quick(schedule, ~self.plan.key)
        run = self.run(plan, setting)
        progress = run.play(self.start(run), on_block)
        clock, dimension = progress.clock, self.survey.extent.dimension
        found = read(progress.log, clock.first_kept, clock.step, clock.cool_at, dimension)
        spent = setting.spent + clock.step * (plan.num_chains + plan.layout.groups)
        return run.end(progress).mode, setting._replace(spent=spent, mode_stderr=found.mode_stderr)

    def facts(self, run: Run, setting: Setting, progress: Progress, roughly: bool = False) -> Facts:
        """After the run. To know them `roughly` is enough to choose a gamma."""
        plan, ending, xp = run.plan, run.end(progress), self.xp
        survey, nbeta, extent = Survey(plan, run.target.objective), plan.nbeta, self.survey.extent
        small = ending.finite_gradient, ending.felt, ending.tuned
        finite_gradient, felt, tuned = small if plan.traced else jax.device_get(small)
        moved = survey.moving & (setting.sizes > 0)
        loss, loss_stderr, drop, drop_stderr = survey.drop(ending.mode, roughly)
        prior_rise = survey.prior_rise(ending.mode, setting.gamma, extent.dimension / nbeta)
        forceless = self.survey.changes_with(moved & ~felt)
        at_baseline = run.observe(
            ending.mode if plan.baseline == "mode" else survey.objective.origin
        )
        return Facts(
            localization=setting.gamma,
            relative=setting.relative,
            dimension=extent.dimension,
            # In its own units, every array has a mean square of 1.
            norm=xp.where(setting.relative, extent.dimension**0.5, extent.norm),
            fall=nbeta * self.fall,
            loss=loss,
            loss_stderr=loss_stderr,
            drop=nbeta * drop,
            drop_stderr=xp.hypot(nbeta * drop_stderr, setting.mode_stderr),
            prior_rise=nbeta * prior_rise,
            rounding=0 * loss if roughly else nbeta * survey.rounding(ending.cold, ending.hot),
            scale_free=self.scale_free,
            exact_pass=xp.asarray(survey.is_exact),
            moved=moved,
            finite_gradient=finite_gradient,
            forceless=forceless,
            spent=setting.spent,
            tuned=tuned,
            at_baseline=at_baseline if plan.traced else jax.device_get(at_baseline),
        )

    def check(self, facts: Facts) -> None:
        """A direct call raises at faults that no setting mends."""
        self.plan.objective.check_finite(np.isfinite(facts.loss), facts.finite_gradient)
        if names := np.array(self.plan.objective.model.array_names)[facts.forceless].tolist():
            raise ValueError(f"{NO_GRADIENT} They are {names}.")

    @functools.cached_property
    def _own_sizes(self) -> Sizes:
        if not self.survey.extent.typical:
            raise ValueError(
                "relative localization needs weights that have a size, and all of params "
                "are zero. Pass localization as a plain number."
            )
        return self.survey.own_sizes(self.fall)


def _in_units(layout: Layout, objective: Objective, sizes: Sizes) -> tuple[Weights, Weights]:
    """An array of size zero then never moves."""
    units = objective.spread(sizes)
    return jax.tree.map(lambda w, x: jnp.where(x == 0, 1, w / x), objective.origin, units), units
