"""What does the paper say? Each of its formulas is one function here."""
