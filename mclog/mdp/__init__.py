"""Finite Markov decision processes, known or counted, and their solution."""
