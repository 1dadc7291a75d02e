"""Differential testing against hook-based FSDP."""
