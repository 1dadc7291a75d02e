"""Errors, the private names of torch, and helpers that use nothing else of fshard."""
