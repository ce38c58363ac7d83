"""One file for each algorithm that wins accuracy back."""
