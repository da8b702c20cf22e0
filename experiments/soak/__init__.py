"""Seeded random problems against independent answers: `python -m experiments.soak`."""
