"""A table as a log: column roles, checks, and batches of whole episodes."""
