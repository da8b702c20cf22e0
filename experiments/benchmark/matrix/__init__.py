"""Every public call through every door, each beside a yardstick: `python -m experiments.benchmark.matrix`."""
