"""How close the answers are to exact ones."""
