"""Modular division (Power et al., 2022), and a small transformer that learns it."""

from typing import NamedTuple

import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int

from benchmarks.common.files import StudyError
from benchmarks.common.models import Tokens, Transformer

Operands = Int[np.ndarray, "example 2"]


class Divisions(NamedTuple):
    operands: Operands
    quotients: Int[np.ndarray, " example"]


def divisions(prime: int) -> Divisions:
    """Every a / b modulo `prime`, for b other than 0."""
    if prime < 3 or any(prime % factor == 0 for factor in range(2, int(prime**0.5) + 1)):
        raise StudyError(f"prime must be an odd prime, so that division is defined; got {prime}.")
    quotients, divisors = np.mgrid[:prime, 1:prime].reshape(2, -1).astype(np.int32)
    return Divisions(np.stack([quotients * divisors % prime, divisors], axis=1), quotients)


def pairs(operands: Operands, count: int) -> tuple[Operands, Operands]:
    """Random pairs of these examples that differ in both operands."""
    first, second = np.nonzero((operands[:, None] != operands).all(axis=-1))
    chosen = np.random.default_rng(0).integers(len(first), size=count)
    return operands[first[chosen]], operands[second[chosen]]


class Divider(nn.Module):
    prime: int
    width: int
    depth: int
    heads: int
    dropout: float

    def setup(self) -> None:
        self.embedding = nn.Embed(self.prime, self.width)
        self.encoder = Transformer(self.depth, self.heads, expansion=4, dropout=self.dropout)
        self.head = nn.Dense(self.prime)

    def embed(self, operands: Int[Array, "batch 2"]) -> Tokens:
        return self.embedding(operands)

    def classify(self, embedded: Tokens) -> Float[Array, "batch class"]:
        return self.head(self.encoder(embedded))

    def __call__(self, operands: Int[Array, "batch 2"]) -> Float[Array, "batch class"]:
        return self.classify(self.embed(operands))
