"""The data layer: graphs and their features."""
