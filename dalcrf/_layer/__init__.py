"""How does a network's padded batch get in?"""
