"""What users ask for and what runtimes offer, as data."""
