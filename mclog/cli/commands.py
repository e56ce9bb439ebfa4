"""What each command says of itself. Its options are in `api/keywords.py`."""

from mclog.api import keywords
from mclog.cli.mirror import Mirror

_BLACKJACK = "data/blackjack.parquet --target data/stick_at_20.csv"

estimate = Mirror(
    "estimate",
    "The value of the logging policy and of a target, with tables by state.",
    [f"{_BLACKJACK} --states-out states.csv"],
    keywords.EstimateKeywords,
)
compare = Mirror(
    "compare",
    "Rank several policies beside the logging policy, in one pass.",
    [f"{_BLACKJACK} --target uniform"],
    keywords.CompareKeywords,
)
improve = Mirror(
    "improve",
    "Learn a better policy from some episodes, and score it on the rest.",
    ["data/blackjack.parquet -o policy.csv"],
    keywords.ImproveKeywords,
)
check = Mirror(
    "check",
    "List every problem of a log. Exits 1 if it cannot be trusted.",
    [_BLACKJACK],
    keywords.CheckKeywords,
)
report = Mirror(
    "report",
    "Write one page, with charts, to decide from.",
    [f"{_BLACKJACK} -o report.html"],
    keywords.ReportKeywords,
    required="output",
)
convert = Mirror(
    "convert",
    "Write any log, or another tool's, as a canonical, ordered Parquet log.",
    ["batches.json --format rllib -o log.parquet"],
    keywords.ConvertKeywords,
    required="output",
)
simulate = Mirror(
    "simulate",
    "Play episodes of a problem and write their log.\n\n"
    "ENV is blackjack, loop, sailboat, gym:ID for a Gymnasium environment, or a file of transitions with the "
    "columns state, action, next_state, prob, reward, terminated and start_prob.",
    [
        "blackjack --episodes 100000 --seed 1 -o log.parquet",
        "sailboat --episodes 1000000 --learn epsilon-greedy --policy-out helm.csv",
    ],
    keywords.SimulateKeywords,
    fixed={"keep_log": False},
)
solve = Mirror(
    "solve",
    "Find a policy's exact values, or the optimal policy.\n\n"
    "ENV is blackjack, loop, sailboat, a file of transitions as for simulate, or gym:ID for a Gymnasium "
    "environment that lists its transitions.",
    [
        "blackjack --policy data/stick_at_20.csv --states-out exact.csv",
        "sailboat --epsilon 0.1 --policy-out helm.csv",
    ],
    keywords.SolveKeywords,
)
