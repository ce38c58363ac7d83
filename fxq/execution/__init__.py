"""Running a graph on samples, and measuring how far it is from float."""
