"""Number formats and quantizers. Nothing here knows of graphs."""
