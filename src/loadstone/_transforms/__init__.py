"""Lazy steps from one model to another."""
