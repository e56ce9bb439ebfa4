"""Problems that write logs, and their exact values. Nothing that reads a log imports this."""
