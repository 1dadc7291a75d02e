"""The `fshard` command."""
