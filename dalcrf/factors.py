"""Factors over any number of nodes, and hard constraints. Each is a pytree for a group of like factors."""

from dalcrf._data.factors import AllDifferent, Count, Learned, Table

__all__ = ["AllDifferent", "Count", "Learned", "Table"]
