"""Shared memory and pipes between the CPU ranks of one host."""
