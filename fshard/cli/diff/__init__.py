"""`fshard diff`."""
