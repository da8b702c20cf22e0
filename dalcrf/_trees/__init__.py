"""Messages along an order: forests, the tree-reweighted bound, SDCA on examples, and their derivatives."""
