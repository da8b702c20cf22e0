"""Time PGMax's sum-product on the problem in a file. This runs beside JAX 0.4.38, which PGMax needs."""

import json
import sys
import time
from functools import partial

import jax
import numpy as np
from pgmax import fgraph, fgroup, infer, vgroup

_MOST_SWEEPS = 1000


def main(path: str) -> None:
    """Print the seconds of the first call and of later ones, with the fewest sweeps that reach `error`."""
    problem, began = np.load(path), time.perf_counter()
    variables = vgroup.NDVarArray(num_states=problem["nodes"].shape[1], shape=(len(problem["nodes"]),))
    graph = fgraph.FactorGraph(variable_groups=variables)
    pairs = [[variables[first], variables[second]] for first, second in problem["edges"].tolist()]
    graph.add_factors(fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=problem["tables"]))
    solver = infer.build_inferer(graph.bp_state, backend="bp")
    start = solver.init(evidence_updates={variables: problem["nodes"]})
    building = time.perf_counter() - began

    @partial(jax.jit, static_argnums=(1, 2))
    def run(arrays, sweeps, damping):
        arrays = solver.run(arrays, num_iters=sweeps, damping=damping, temperature=1.0)
        return arrays, infer.get_marginals(solver.get_beliefs(arrays))[variables]

    def needed(damping):
        arrays = start
        for sweeps in range(1, _MOST_SWEEPS):
            arrays, marginals = run(arrays, 1, damping)
            if np.abs(marginals - problem["marginals"]).max() <= problem["error"]:
                return sweeps
        return _MOST_SWEEPS

    sweeps, damping = min((needed(damping), damping) for damping in (0.0, 0.2, 0.5))
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        jax.block_until_ready(run(start, sweeps, damping))
        seconds.append(time.perf_counter() - began)
    print(json.dumps({"first": building + seconds[0], "later": seconds[1:], "sweeps": sweeps}))


if __name__ == "__main__":
    main(sys.argv[1])
