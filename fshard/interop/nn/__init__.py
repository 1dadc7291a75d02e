"""`nn.Module`s as pure functions, and without their weights."""
