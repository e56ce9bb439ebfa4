"""Reductions of a log to answers: they join labelled batches and policies to the estimators."""
