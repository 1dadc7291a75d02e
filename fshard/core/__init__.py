"""Immutable descriptions of meshes, layouts and collectives. Nothing here does I/O."""
