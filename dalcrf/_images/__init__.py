"""How does an image become a graph?"""
