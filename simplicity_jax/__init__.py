"""How simple is a trained network? The local learning coefficient and the effective degree."""
