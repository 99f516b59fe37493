"""From the files of a folder to one whole checkpoint."""
