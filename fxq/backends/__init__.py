"""One directory for each runtime. None imports another, and only `fxq.api` imports them."""
