"""Exact answers on chains and trees, by messages along an order."""
