"""Tells whether a plan still holds, by watching the Python state that its recording read."""
