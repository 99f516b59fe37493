"""Files and folders behind a URL. Imported only when one is given."""
