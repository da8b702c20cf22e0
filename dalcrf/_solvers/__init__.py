"""The solver layer: one driver, and solvers that are an `init` and a `step`."""
