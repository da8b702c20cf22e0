"""Names for the arrays that pass through the package.

A value is a NumPy array while it is prepared on the host, and a JAX array or tracer otherwise. Type checkers
cannot follow that choice, so for them `Tensor` allows any operation.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

if TYPE_CHECKING:
    Tensor: TypeAlias = Any
else:
    Tensor = jax.Array | np.ndarray

Namespace: TypeAlias = Any
"""The module `numpy` or `jax.numpy`."""

Scalar: TypeAlias = Float[Tensor, ""]
Count: TypeAlias = Int[Tensor, ""]
Flag: TypeAlias = Bool[Tensor, ""]
Seed: TypeAlias = UInt32[Tensor, "2"]

# As users hold them: a row per clique.
EdgeList: TypeAlias = Int[Tensor, "edges 2"]
Scopes: TypeAlias = Int[Tensor, "factors ends"]
Labels: TypeAlias = Int[Tensor, " nodes"]
Mask: TypeAlias = Bool[Tensor, " cliques"]
NodeRows: TypeAlias = Float[Tensor, "nodes labels"]
EdgeRows: TypeAlias = Float[Tensor, "edges labels labels"]
EndRows: TypeAlias = Float[Tensor, "edges 2 labels"]

# As the kernels hold them: the clique axis last, so that vector lanes run across cliques.
PerClique: TypeAlias = Float[Tensor, " cliques"]
Tables: TypeAlias = Float[Tensor, "*table cliques"]
EdgeTables: TypeAlias = Float[Tensor, "labels labels edges"]
AtEnds: TypeAlias = Float[Tensor, "ends labels cliques"]
Ends: TypeAlias = Int[Tensor, "ends cliques"]
Kept: TypeAlias = Int[Tensor, "*ends kept cliques"]
Degrees: TypeAlias = Float[Tensor, "*ends cliques"]

Weights: TypeAlias = tuple[Tensor, ...]
"""The node weights W, the edge weights V and those of each group of factors, or anything of their shapes."""
