"""Running the user's own module with quantizers: by replacing its layers, or by intercepting its calls."""
