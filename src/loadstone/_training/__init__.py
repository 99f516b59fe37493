"""Training state: finding it in live objects, restoring it, and keeping steps."""
