"""The public transforms, which take a function and give another, and `debug`."""
