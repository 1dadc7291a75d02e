"""Functions from functions to functions, one to a file."""
