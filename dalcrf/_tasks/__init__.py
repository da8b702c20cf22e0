"""The task layer: validate, pad, call a solver and wrap its result."""
