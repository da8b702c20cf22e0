"""What is it about? Graphs, their features, and the arrays that hold them."""
