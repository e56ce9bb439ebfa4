"""Policies as tables and as targets of an evaluation."""
