"""The estimators, one to a file, and `evaluate`, which runs them on a log."""

# Where each built-in estimator lives. It is imported only when it is named.
ESTIMATORS = {
    "auto": "importance_sampling.AUTO",
    "weighted": "importance_sampling.WEIGHTED",
    "ordinary": "importance_sampling.ORDINARY",
    "per_decision": "per_decision.PER_DECISION",
    "weighted_per_decision": "per_decision.WEIGHTED_PER_DECISION",
    "per_decision_baseline": "importance_sampling.PER_DECISION_BASELINE",
    "model": "model_based.MODEL",
    "doubly_robust": "doubly_robust.DOUBLY_ROBUST",
    "weighted_doubly_robust": "doubly_robust.WEIGHTED_DOUBLY_ROBUST",
}
INTERVALS = ("default", "sequential", "bound", "bootstrap")
