"""How is it solved? The driver, and the solvers that it runs."""
