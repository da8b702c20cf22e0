"""How well the models predict on public data."""
