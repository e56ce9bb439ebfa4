"""One module for each public call. A command is a thin mirror of the call of the same name."""
