"""The steps of a run: where they are kept, which of them stay, and writing them in turn."""
