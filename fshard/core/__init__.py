"""What every layer shares: meshes, layouts, descriptions of collectives, and the running context.

Nothing here communicates or does I/O. All is immutable but `World.clock` and `context.py`'s two
variables.
"""
