"""Models fitted to the state's columns, for logs whose states hardly repeat."""
