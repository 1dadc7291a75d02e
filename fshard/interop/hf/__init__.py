"""Hugging Face models and peft adapters."""
