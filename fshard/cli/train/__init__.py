"""`fshard train`."""
