"""Where files are written: the twins of sources."""
