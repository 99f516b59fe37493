"""Opening, loading, verifying and fetching."""
