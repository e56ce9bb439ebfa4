"""Reading and writing tables: files, frames, and the logs of other tools."""
