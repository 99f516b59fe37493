"""The self-contained HTML pages of `diff`, `stats` and `history`."""
