"""Learning through the layer, and through `fit`."""
