"""The parts of `restore`. Each plans and checks; nothing changes until `restore` says so."""
