"""`fshard plan`."""
