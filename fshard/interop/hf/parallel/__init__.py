"""Tensor and expert parallelism for Hugging Face models, by their own plans."""
