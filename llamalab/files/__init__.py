"""Bytes on disk: the GGUF reader and the block formats."""
