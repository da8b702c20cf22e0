"""Inference on graphs with loops by passing messages, which keeps no table for any clique."""
