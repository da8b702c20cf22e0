"""Learning by L-BFGS on the host, with any engine's log Z: the likelihood, and the marginal likelihood."""
