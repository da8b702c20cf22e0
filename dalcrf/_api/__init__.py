"""What was asked? Each function checks its input, calls an engine and wraps the result."""
