"""`Bethe` on a published network."""

import dalcrf
from experiments.common.data import network, network_stem, uai_solution


def test_bethe_comes_near_a_pedigrees_published_marginals(data):
    marginals, log_z = uai_solution(network_stem(data, "linkage_14"))
    nodes, factors = network(data, "linkage_14")
    out = dalcrf.infer(nodes, factors=factors, entropy=dalcrf.Bethe(), tolerance=1e-2)
    assert abs(out.nodes - marginals).mean() < 0.01 and abs(out.value - log_z) < 4
