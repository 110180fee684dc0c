"""The LLC and WBIC of a NumPyro model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import check_callable, count_examples, plain_examples
from simplicity_jax._src.llc.estimate import estimate_llc
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.objective.model import TRAINING_MODE, depends

Site = dict[str, Any]


def numpyro_llc(
    key: PRNGKeyArray,
    model: Callable[..., Any],
    point: Mapping[str, PyTree],
    data: PyTree,
    **options: Any,
) -> LLCResult:
    """`estimate_llc` for the negative log likelihood of a NumPyro model. Read `.wbic` for WBIC.

    Chains run in NumPyro's unconstrained space, where `observables` see the point too. The
    localization takes the place of the model's priors.

    Args:
      key, options: as for `estimate_llc`.
      model: it observes each example along the first axis. It either takes a batch of any size,
        or subsamples its data in a plate, whose `subsample_size` gives way to `batch_size`.
      point: a value for every latent site, such as a maximum-likelihood estimate. That of a
        `flax_module` is its tree of weights, under "name$params". Its batch statistics go
        under "name$state", as in SVI's `mutable_state`, and are held fixed.
      data: the model's arguments, as a tuple, or its keyword arguments, as a dict.
    """
    from numpyro.distributions import biject_to  # slow to import

    check_callable("model", model, "that calls numpyro.sample")
    n, plates = count_examples("data", data := plain_examples(data)), []
    held: set[str] = set()  # the mutable sites

    def value(name: str) -> PyTree:
        given = point[name]
        if isinstance(given, Mapping):
            return jax.tree.map(lambda x: jnp.asarray(x, float), given)
        return jnp.asarray(given, float)

    def look(site: Site) -> Any:
        if site["type"] == "plate" and site["args"][1] is not None:
            if site["args"][0] != n:
                raise ValueError(f"The plate {site['name']!r} must subsample all {n} examples.")
            plates.append(site["name"])
        if site["type"] == "mutable":
            held.add(site["name"])
            return _state_at(site, point)
        return value(site["name"]) if site["name"] in point else None

    def states(inputs: PyTree) -> list[PyTree]:
        return [site["value"] for name, site in _trace(model, inputs, look).items() if name in held]

    def unconstrain() -> dict[str, PyTree]:
        # Compiled, so that these stand-ins for the data are never made.
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.result_type(x)), data)
        sites = _trace(model, blank, look).items()
        latent = {k: s for k, s in sites if _is_latent(s) and jax.tree.leaves(s["value"])}
        if set(latent) != set(point) - held:
            raise ValueError(
                f"point must give exactly the sites {sorted(latent)}; got {sorted(point)}."
            )
        if held and depends(states, blank):
            raise ValueError(TRAINING_MODE)
        for name, site in latent.items():
            if any(frame.name in plates for frame in site["cond_indep_stack"]):
                raise ValueError(f"The site {name!r} is latent for each example. Sum it out.")
        return {name: biject_to(_support(s)).inv(value(name)) for name, s in latent.items()}

    free = jax.jit(unconstrain)()
    state = {name: jax.tree.map(jnp.asarray, point[name]) for name in held & point.keys()}
    loss = _NegativeLogLikelihood(model, tuple(dict.fromkeys(plates)))
    if plates:
        loss_at_rows = jax.tree_util.Partial(loss, jax.tree.map(jnp.asarray, data), state)
        return estimate_llc(key, loss_at_rows, free, np.arange(n), **options)
    return estimate_llc(key, jax.tree_util.Partial(loss, None, state), free, data, **options)


@dataclasses.dataclass(frozen=True)  # equal for equal models, so that it compiles once
class _NegativeLogLikelihood:
    model: Callable[..., Any]
    plates: tuple[str, ...]  # those that subsample. The model then gets all the data, and rows

    def __call__(
        self, data: PyTree, state: dict[str, PyTree], free: dict[str, PyTree], batch: PyTree
    ) -> Float[Array, " b"]:
        from numpyro.distributions import biject_to

        size, terms = count_examples("data", batch), []

        def value_of(site: Site) -> Any:
            if site["type"] == "plate" and site["name"] in self.plates:
                site["args"] = (site["args"][0], size)
                return batch
            if site["type"] == "mutable":
                return _state_at(site, state | free)
            known = _is_latent(site) and site["name"] in free
            return biject_to(_support(site))(free[site["name"]]) if known else None

        for name, site in _trace(self.model, data if self.plates else batch, value_of).items():
            if site["type"] == "sample" and site["is_observed"]:
                log_prob = site["fn"].log_prob(site["value"])
                if log_prob.shape[:1] != (size,):
                    raise ValueError(
                        f"The site {name!r} of model must have one log probability per example "
                        f"along its first axis; its shape is {log_prob.shape}."
                    )
                scale = 1.0 if site["scale"] is None else site["scale"]
                if any(frame.name in self.plates for frame in site["cond_indep_stack"]):
                    scale = scale * size / count_examples("data", data)
                terms.append((scale * log_prob).reshape(size, -1).sum(1))
        if not terms:
            raise ValueError("model observes nothing. Put the observations in data.")
        return -jnp.sum(jnp.stack(terms), 0)


def _trace(
    model: Callable[..., Any], batch: PyTree, value_of: Callable[..., Any]
) -> dict[str, Site]:
    from numpyro import handlers

    fixed = handlers.trace(handlers.seed(handlers.substitute(model, substitute_fn=value_of), 0))
    if isinstance(batch, Mapping):
        return dict(fixed.get_trace(**batch))
    return dict(fixed.get_trace(*(batch if isinstance(batch, tuple | list) else (batch,))))


def _state_at(site: Site, point: Mapping[str, PyTree]) -> PyTree:
    """What to substitute at a mutable site."""
    name = site["name"]
    if name not in point:
        if site["value"] is None:
            raise ValueError(f"point needs {name!r} too: the batch statistics after training.")
        return None
    state = flax.core.unfreeze(point[name])
    if name.endswith("$state") and name.removesuffix("$state") + "$params" not in point:
        # random_flax_module has no weights here, so it makes a fresh state, and keeps that dict.
        if site["value"] is not None:
            site["value"].update(state)
        return None
    return state


def _is_latent(site: Site) -> bool:
    return site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])


def _support(site: Site) -> Any:
    from numpyro.distributions import constraints

    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real)
    return site["fn"].support
