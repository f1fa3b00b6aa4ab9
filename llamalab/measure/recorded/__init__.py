"""Measurements from real GPUs, a JSON file for each card. Running this package makes one."""
