"""Models of packed sequences, and the parts for building them."""
