"""Statistics, and the ranges chosen from them."""
