"""The ways to train that `compare` sets side by side."""
