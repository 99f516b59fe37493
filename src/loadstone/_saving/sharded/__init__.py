"""Saving from every rank of a job at once."""
