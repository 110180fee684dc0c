"""Learning coefficients of deep linear networks, in exact arithmetic."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

from simplicity_jax._src.core.checks import check_count


def learning_coefficient(widths: Sequence[int], rank: int) -> tuple[Fraction, int]:
    """Aoyagi's learning coefficient and its multiplicity.

    This is the minimum over all weights that give the true map. The local value at one such
    point can be larger.

    Args:
      widths: H_0, ..., H_M, the input included.
      rank: the rank of the true map.

    Example:
      >>> sj.dln.learning_coefficient([6, 6, 6, 6], 2)
      (Fraction(31, 2), 3)

    Reference: Aoyagi, "Consideration on the learning efficiency of multiple-layered neural
    networks with linear units", 2024.
    """
    widths = check_widths(widths)
    rank = _check_rank("rank", rank, min(widths))
    deficits = sorted(width - rank for width in widths)
    depth = len(widths) - 1
    ell = next((i for i in range(1, depth) if sum(deficits[: i + 1]) < i * deficits[i + 1]), depth)
    smallest = deficits[: ell + 1]
    total = sum(smallest)
    a = total - (-(-total // ell) - 1) * ell
    pairs = sum(x * y for x, y in itertools.combinations(smallest, 2))
    value = Fraction(rank * (widths[0] + widths[-1] - rank) + pairs, 2)
    value += Fraction(a * (ell - a) - (ell - 1) * total**2, 4 * ell)
    return value, a * (ell - a) + 1


def jacobian_bound(widths: Sequence[int], layer_ranks: Sequence[int]) -> Fraction:
    """Half the rank of the Jacobian of the product map: a lower bound on the local value.

    Args:
      widths: H_0, ..., H_M, the input included.
      layer_ranks: the rank of each of the M layers. A product of layers is taken to have the
        least of their ranks, as it has for layers in general position.

    Example:
      >>> sj.dln.jacobian_bound([8, 8, 8], [0, 8])
      Fraction(32, 1)
    """
    widths = check_widths(widths)
    if len(layer_ranks) != len(widths) - 1:
        raise ValueError(f"layer_ranks must hold {len(widths) - 1} ranks, one for each layer.")
    ranks = [
        _check_rank("layer_ranks", r, min(widths[k : k + 2])) for k, r in enumerate(layer_ranks)
    ]
    before = [min([widths[0], *ranks[:k]]) for k in range(len(ranks))]
    after = [0] + [min([widths[-1], *ranks[k + 1 :]]) for k in range(len(ranks))]
    return Fraction(sum(b * (after[k + 1] - after[k]) for k, b in enumerate(before)), 2)


def regular_share(widths: Sequence[int], layer_ranks: Sequence[int]) -> float:
    """Of the learning coefficient, what the directions with a curvature give."""
    regular = jacobian_bound(widths, layer_ranks)
    return float(regular / max(regular, learning_coefficient(widths, min(layer_ranks))[0]))


def check_widths(widths: Sequence[int]) -> tuple[int, ...]:
    if len(widths) < 2:
        raise ValueError("widths must include the input and the output, so at least two numbers.")
    return tuple(check_count("each of widths", width) for width in widths)


def _check_rank(name: str, rank: int, largest: int) -> int:
    if check_count(name, rank, minimum=0) > largest:
        raise ValueError(f"{name} cannot exceed the narrowest width, {largest}; got {rank}.")
    return int(rank)
