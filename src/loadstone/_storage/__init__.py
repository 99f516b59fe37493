"""Bytes by offset: files, memory, windows on other sources, archives and their members."""
