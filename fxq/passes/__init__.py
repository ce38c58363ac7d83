"""One file for each algorithm that wins accuracy back, and the rule that keeps those that help."""
