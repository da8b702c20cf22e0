"""Other CRF libraries, run on dalcrf's tasks with the same features. Only their training is timed."""
