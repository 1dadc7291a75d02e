"""Bridges to `nn.Module`, Hugging Face and `DTensor`."""
