"""The native loops behind `_codecs`."""
