"""The LLC and WBIC of a NumPyro model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from simplicity_jax._checks import check_callable, count_examples
from simplicity_jax.llc.estimator import estimate_llc
from simplicity_jax.llc.result import LLCResult


def numpyro_llc(
    key: PRNGKeyArray,
    model: Callable[..., Any],
    point: Mapping[str, ArrayLike],
    data: PyTree,
    **options: Any,
) -> LLCResult:
    """`estimate_llc` for the negative log likelihood of a NumPyro model. Read `.wbic` for WBIC.

    Chains run in NumPyro's unconstrained space, where `observables` see the point too. The
    localization takes the place of the model's priors.

    Args:
      key, options: as for `estimate_llc`.
      model: it must take a batch of any size, and observe each example along the first axis.
      point: a value for every latent site, such as a maximum-likelihood estimate.
      data: the model's arguments, as a tuple, or its keyword arguments, as a dict.
    """
    from numpyro.distributions import biject_to  # slow to import

    check_callable("model", model, "that calls numpyro.sample")
    count_examples("data", data)
    values = {name: jnp.asarray(value, float) for name, value in point.items()}
    first = jax.tree.map(lambda x: jnp.asarray(x[:2]), data)
    sites = _trace(model, first, lambda site: values.get(site["name"]))
    latent = {name: site for name, site in sites.items() if _is_latent(site)}
    if set(latent) != set(values):
        raise ValueError(
            f"point must give exactly the sites {sorted(latent)}; got {sorted(values)}."
        )
    free = {name: biject_to(_support(site)).inv(values[name]) for name, site in latent.items()}
    return estimate_llc(key, _NegativeLogLikelihood(model), free, data, **options)


@dataclasses.dataclass(frozen=True)  # equal for equal models, so that it compiles once
class _NegativeLogLikelihood:
    model: Callable[..., Any]

    def __call__(self, free: dict[str, Array], batch: PyTree) -> Float[Array, " batch"]:
        from numpyro.distributions import biject_to

        def constrain(site: dict[str, Any]) -> Array | None:
            return biject_to(_support(site))(free[site["name"]]) if _is_latent(site) else None

        size, terms = count_examples("data", batch), []
        for name, site in _trace(self.model, batch, constrain).items():
            if site["type"] == "sample" and site["is_observed"]:
                log_prob = site["fn"].log_prob(site["value"])
                if log_prob.shape[:1] != (size,):
                    raise ValueError(
                        f"The site {name!r} of model must have one log probability per example "
                        f"along its first axis; its shape is {log_prob.shape}."
                    )
                scale = 1.0 if site["scale"] is None else site["scale"]
                terms.append((scale * log_prob).reshape(size, -1).sum(1))
        if not terms:
            raise ValueError("model observes nothing. Put the observations in data.")
        return -jnp.sum(jnp.stack(terms), 0)


def _trace(
    model: Callable[..., Any], batch: PyTree, value_of: Callable[..., Any]
) -> dict[str, Any]:
    from numpyro import handlers

    fixed = handlers.trace(handlers.substitute(handlers.seed(model, 0), substitute_fn=value_of))
    if isinstance(batch, Mapping):
        return dict(fixed.get_trace(**batch))
    return dict(fixed.get_trace(*(batch if isinstance(batch, tuple | list) else (batch,))))


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])


def _support(site: dict[str, Any]) -> Any:
    from numpyro.distributions import constraints

    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real)
    return site["fn"].support
