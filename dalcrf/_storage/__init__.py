"""How do models and data get to and from files?"""
