"""`fsdp(f, lazy=True)`: Python runs on every call, and each weight is gathered at its use."""
