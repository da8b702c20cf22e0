"""How is it made fast? Sums, maxima, features, slots, loops over blocks, and every hint to XLA."""
