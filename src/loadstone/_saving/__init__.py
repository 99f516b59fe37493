"""Planning and committing what is written."""
