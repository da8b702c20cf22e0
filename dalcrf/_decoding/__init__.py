"""Which labelling is best? TRW-S, rounding, search, and the incumbent."""
