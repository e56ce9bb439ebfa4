"""Better policies from a log."""
