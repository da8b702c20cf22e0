"""Learning from whole examples: SDCA and L-BFGS, over oracles that give log Z and its gradient."""
