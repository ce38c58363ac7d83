"""The pattern matcher, and one file for each family of rules."""
