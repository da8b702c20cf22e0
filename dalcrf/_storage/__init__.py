"""How is a model saved, and loaded again?"""
