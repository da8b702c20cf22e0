"""The maths layer: entropies, A, Ψ and the certificate, as pure functions with the clique axis last."""
