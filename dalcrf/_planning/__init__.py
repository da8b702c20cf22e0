"""How is it laid out? The task, its orders and its blocks: made by NumPy where they are concrete."""
