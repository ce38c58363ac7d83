"""What the formats without a graph share: they hold a model's own tensors, and the runtime brings the code."""
