#!/usr/bin/env python3
"""Hold mclog's estimators against SCOPE-RL's: scope_agreement.py [MCLOG]

Run it with a Python that has scope-rl and pyarrow. MCLOG is the mclog command, which may be another
environment's. Episodes have equal length, as SCOPE-RL requires, and q is given.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scope_rl.ope import discrete

RIVALS = {
    "ordinary": discrete.TrajectoryWiseImportanceSampling,
    "weighted": discrete.SelfNormalizedTIS,
    "per_decision": discrete.PerDecisionImportanceSampling,
    "weighted_per_decision": discrete.SelfNormalizedPDIS,
    "doubly_robust": discrete.DoublyRobust,
    "weighted_doubly_robust": discrete.SelfNormalizedDR,
}
TOLERANCE = 1e-8


def gaps(command: str, episodes: int, length: int, gamma: float) -> dict[str, float]:
    rng, rows = np.random.default_rng(length), np.arange(episodes * length)
    behavior = rng.dirichlet(np.full(3, 5.0), len(rows))
    target = 0.7 * behavior + 0.3 * rng.dirichlet(np.ones(3), len(rows))
    action = (rng.random((len(rows), 1)) > behavior.cumsum(axis=1)[:, :-1]).sum(axis=1)
    reward, q = rng.normal(size=len(rows)) + 0.3 * action, rng.normal(size=(len(rows), 3))
    columns = {"episode": rows // length, "reward": reward, "v": (target * q).sum(axis=1)}
    for name, table in (("behavior_prob", behavior), ("target_prob", target), ("q", q)):
        columns[name] = table[rows, action]
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table(columns), log := Path(folder, "log.parquet"))
        options = f"--estimator {','.join(RIVALS)} --q-column q --v-column v --gamma {gamma} --json".split()
        ours = json.loads(subprocess.check_output([command, "estimate", log, *options]))["target"][
            "estimates"
        ]
    inputs = {
        "step_per_trajectory": length,
        "action": action,
        "reward": reward,
        "pscore": columns["behavior_prob"],
        "evaluation_policy_action_dist": target,
        "state_action_value_prediction": q,
        "gamma": gamma,
    }
    return {name: abs(ours[name] - rival().estimate_policy_value(**inputs)) for name, rival in RIVALS.items()}


if __name__ == "__main__":
    command = sys.argv[1] if len(sys.argv) > 1 else "mclog"
    found = [gaps(command, 2_000, length, gamma) for length, gamma in ((1, 1.0), (5, 1.0), (20, 0.95))]
    worst = {name: max(each[name] for each in found) for name in RIVALS}
    for name, gap in worst.items():
        print(f"{name:24}{gap:.1e}")
    sys.exit(int(max(worst.values()) > TOLERANCE))
