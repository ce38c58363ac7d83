"""Models that generate: their key-value cache, and the folder that other libraries load."""
