"""Merging several models into one, as a mergekit configuration describes."""
