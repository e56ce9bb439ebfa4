"""Other tools' logs, read without those tools, as tables with mclog's column names."""
