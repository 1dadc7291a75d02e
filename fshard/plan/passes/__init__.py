"""The rewrites that schedule a graph. `pipeline` lists them."""
