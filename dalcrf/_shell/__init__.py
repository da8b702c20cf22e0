"""The shell: estimators, graph builders, saved files and the demo."""
