"""Read the field's files: columns of tagged text, and networks of the UAI inference competitions."""

from dalcrf._storage.conll import read_conll
from dalcrf._storage.uai import read_factors, read_uai

__all__ = ["read_conll", "read_factors", "read_uai"]
