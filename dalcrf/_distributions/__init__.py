"""The CRF as a distribution: on a graph, and over segments."""
