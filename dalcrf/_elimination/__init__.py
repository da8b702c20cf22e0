"""Exact answers on graphs with loops, by variable elimination."""
