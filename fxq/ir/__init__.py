"""The graph: typed views of an fx graph, what its operators mean, and its file format."""
