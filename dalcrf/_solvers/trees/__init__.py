"""How is it solved under `TreeReweighted`? Whole components take the place of cliques."""
