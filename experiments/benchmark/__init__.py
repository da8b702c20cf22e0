"""The speed benchmark: `python -m experiments.benchmark DATA`."""
