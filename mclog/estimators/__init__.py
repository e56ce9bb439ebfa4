"""The estimators, one to a file, and `evaluate`, which runs them on a log."""

# Where each built-in estimator lives. It is imported only when it is named.
ESTIMATORS = {
    "auto": "importance_sampling.Auto",
    "weighted": "importance_sampling.WeightedIS",
    "ordinary": "importance_sampling.OrdinaryIS",
    "per_decision": "per_decision.PerDecisionIS",
    "weighted_per_decision": "per_decision.WeightedPerDecisionIS",
    "per_decision_baseline": "importance_sampling.PerDecisionBaseline",
    "model": "model_based.ModelBased",
    "doubly_robust": "doubly_robust.DoublyRobust",
    "weighted_doubly_robust": "doubly_robust.WeightedDoublyRobust",
}
INTERVALS = ("default", "sequential", "bound", "bootstrap")
