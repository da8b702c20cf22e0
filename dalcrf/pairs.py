"""Pair scores that keep a number for each edge, and no table. Pass one wherever `edge_scores` goes.

Each is a pytree, and results have derivatives in its arrays.
"""

from dalcrf._api.pair_arguments import Linear, Potts, Scaled

__all__ = ["Linear", "Potts", "Scaled"]
