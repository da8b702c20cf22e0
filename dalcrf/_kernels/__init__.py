"""How is it made fast? Stores, pair scores, sums, the projection, and every hint to XLA."""
