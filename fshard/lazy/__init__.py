"""`fsdp(f, lazy=True)`: Python runs on every call, and each weight is gathered at its use.

`function.py` gives `f` tensors without memory (`weight.py`). At each use, `call.py` decides what to
hold and prefetch, `server.py` asks the other ranks, and `exchange.py` runs the collectives.
"""
