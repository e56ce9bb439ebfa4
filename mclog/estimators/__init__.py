"""The estimators, one to a file, and `evaluate`, which runs them on a log."""

# The names of the built-in estimators. `settings.built_in` gives the one that a name means.
ESTIMATORS = (
    *("auto", "weighted", "ordinary", "per_decision", "weighted_per_decision", "per_decision_baseline"),
    *("model", "doubly_robust", "weighted_doubly_robust"),
)
INTERVALS = ("default", "sequential", "bound", "bootstrap")
