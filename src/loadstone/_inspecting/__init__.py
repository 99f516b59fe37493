"""Looking into checkpoints: differences, statistics and imports."""
