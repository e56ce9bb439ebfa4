"""Each command's options, declared once for its function's signature and docstring and for `--help`."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

from mclog.estimators import ESTIMATORS
from mclog.options import Help, Names, Reading

if TYPE_CHECKING:
    from mclog.estimators.base import Estimator

File = str | PathLike[str]
Shares = float | str | Sequence[float] | None

_POLICY = "a policy table, a column of probabilities, uniform or always:ACTION."
_OBJECTS = "A table is a path, a frame or a dict. A fitted classifier, or a function of states, will also do."
_GATE = "Fail (exit status 3) unless the difference's interval lies {} this number or percentage."
_MARGINS = 'As in `0`, `"revenue=-1%"` or `{"clicks": 0}`.'

Logs = Annotated[
    object, Help("Files, folders or globs, or a polars, pandas or Arrow table, with a row for each decision.")
]
Target = Annotated[
    object,
    Help(f"The policy to evaluate, if not the target_prob column: {_POLICY}", "POLICY", python=_OBJECTS),
]
Targets = Annotated[
    object,
    Help(
        f"A policy to evaluate, once for each: {_POLICY}",
        "POLICY",
        repeatable=True,
        python=f"{_OBJECTS} Give several as a list, or as a dict by name.",
    ),
]
Gamma = Annotated[float, Help("The discount.", "G", 1.0)]
By = Annotated[
    Names, Help("Also give the values within each segment; several columns as a,b.", repeatable=True)
]
Tables = Annotated[bool | None, Help("Make the tables of states even if states hardly repeat, or never.")]
StatesOut = Annotated[File | None, Help("Write the table of v(s).", "FILE")]
ActionsOut = Annotated[File | None, Help("Write the table of q(s, a).", "FILE")]
ConvertedLog = Annotated[File, Help("Write the log to this .parquet file.", "FILE")]


class OnCluster(Reading, total=False):
    scheduler: Annotated[
        object, Help("Run on this Dask cluster.", "tcp://HOST:PORT", python="A client will also do.")
    ]


# The keywords of an evaluation's `Settings`. Each group adds to the one before.


class Covering(TypedDict, total=False):
    missing_states: Annotated[
        Literal["error", "behavior"],
        Help("Refuse a logged state that a table lacks, or keep the logging policy there.", default="error"),
    ]


class Scoring(Covering, total=False):
    estimator: Annotated[
        "str | Estimator | Sequence[str | Estimator] | None",
        Help(
            f"{', '.join(ESTIMATORS)} or all; auto by default. The first given is the headline.",
            "NAME",
            repeatable=True,
            python="Your own `mclog.Estimator` will also do.",
        ),
    ]
    gamma: Gamma
    level: Annotated[float, Help("The confidence level of the intervals.", "P", 0.95)]
    return_range: Annotated[
        tuple[float, float] | None,
        Help("Bounds on any episode's return, which close an open interval.", "LOW HIGH"),
    ]
    seed: Annotated[int, Help("Of cross-fitting, of the bootstrap and of the split in improve.", "S", 0)]
    require_above: Annotated[
        object, Help(_GATE.format("above"), "[REWARD=]X", repeatable=True, python=_MARGINS)
    ]
    require_below: Annotated[
        object, Help(_GATE.format("below"), "[REWARD=]X", repeatable=True, python=_MARGINS)
    ]
    detect: Annotated[float | str | None, Help("Say how many episodes would show this true difference.", "X")]


class Reporting(Scoring, total=False):
    interval: Annotated[
        Literal["default", "sequential", "bound", "bootstrap"],
        Help(
            "sequential holds however often a growing log is looked at. bound holds at any sample size, and "
            "needs a return range. bootstrap is often too narrow.",
            default="default",
        ),
    ]
    in_sample: Annotated[
        bool, Help("Score a learned policy on the episodes that it was learned from, too.", default=False)
    ]


class Evaluating(Reporting, total=False):
    quantiles: Annotated[Shares, Help("Also give these quantiles of the return.", "P,...", repeatable=True)]
    cvar: Annotated[
        Shares, Help("Also give the mean of this lowest share of returns.", "P,...", repeatable=True)
    ]
    q_column: Annotated[Names, Help("Your q(s, a) for doubly robust, once for each target.", repeatable=True)]
    v_column: Annotated[Names, Help("The target's mean of that q in the state, likewise.", repeatable=True)]


# The commands that read a log


class EstimateKeywords(Evaluating, OnCluster, total=False):
    target: Target
    by: By
    visit: Annotated[Literal["first", "every"], Help("Which visits the tables count.", default="first")]
    tables: Tables
    states_out: StatesOut
    actions_out: ActionsOut
    episodes_out: Annotated[
        File | None, Help("Write each episode's return and weight, and how far it moves the value.", "FILE")
    ]


class CompareKeywords(Evaluating, OnCluster, total=False):
    target: Targets
    by: By


class CheckKeywords(Covering, OnCluster, total=False):
    target: Target


class ReportKeywords(Reporting, OnCluster, total=False):
    target: Targets
    output: Annotated[
        File | None, Help("Write the page to this .html file.", "FILE", python="Without it, use `.plot()`.")
    ]
    by: By
    tables: Tables


class ImproveKeywords(Scoring, OnCluster, total=False):
    output: Annotated[File | None, Help("Write the policy table to this file.", "FILE")]
    method: Annotated[
        Literal["auto", "cautious", "gradual", "rules", "greedy", "iterate", "control", "model", "safe"],
        Help("How to learn. auto changes an action only as far as the evidence supports.", default="auto"),
    ]
    target: Annotated[
        object,
        Help(
            f"The policy at which greedy and iterate start, if not the logging policy: {_POLICY}",
            "POLICY",
            python=_OBJECTS,
        ),
    ]
    epsilon: Annotated[
        float,
        Help("Act at random with this probability, so that the policy can log the next round.", "E", 0.0),
    ]
    min_visits: Annotated[
        int | None, Help("The visits that an action needs to be chosen: 1, or for safe 20.", "N")
    ]
    holdout: Annotated[float, Help("The share of episodes that is kept for scoring.", "P", 0.3)]


class ConvertKeywords(Reading):
    output: ConvertedLog


# The commands that take a problem

Problem = Annotated[
    object,
    Help(
        '"blackjack", "loop", "sailboat", a table of transitions, or a Gymnasium environment or its "gym:ID".'
    ),
]
_ACTING = "a table of the state's columns, action and prob, or uniform."
_ACTING_OBJECTS = "A table is a path, a frame or a dict. A function or a fitted classifier will also do."


class Playing(TypedDict, total=False):
    gamma: Gamma
    start: Annotated[
        object,
        Help(
            "The first state, such as player_sum=13,dealer_card=2,usable_ace=true.",
            "STATE",
            python="A value, or a dict or tuple of its fields, will also do.",
        ),
    ]
    max_steps: Annotated[int | None, Help("The time limit, in place of the problem's own.", "N")]
    missing_states: Annotated[
        Literal["error", "uniform"],
        Help("What to do on reaching a state that a policy table lacks.", default="error"),
    ]


class SimulateKeywords(Playing, total=False):
    episodes: Annotated[int, Help("How many episodes to play.", "N", 1000)]
    output: Annotated[
        File | None,
        Help("Stream the log to this .parquet file.", "FILE", python="Without it, it is the result's `log`."),
    ]
    policy: Annotated[
        object, Help(f"The policy that acts: {_ACTING}", "POLICY", "uniform", python=_ACTING_OBJECTS)
    ]
    target: Annotated[object, Help("Also log this policy's probabilities, as target_prob.", "POLICY")]
    epsilon: Annotated[
        float | None,
        Help("Act at random with this probability: 0, or 0.1 for a learner that explores so.", "E"),
    ]
    seed: Annotated[int | None, Help("The same seed gives the same log. By default a new one is drawn.", "S")]
    exploring_starts: Annotated[
        bool, Help("Draw the first action uniformly, and the first state unless it is given.", default=False)
    ]
    learn: Annotated[
        Literal["exploring-starts", "epsilon-greedy", "off-policy"] | None,
        Help("Improve the policy after each episode, by this kind of Monte Carlo control."),
    ]
    policy_out: Annotated[File | None, Help("Write the learned policy.", "FILE")]
    keep_log: Annotated[
        bool,
        Help("False drops the rows that have no `output`, so that a long run takes no memory.", None, True),
    ]


class SolveKeywords(Playing, total=False):
    policy: Annotated[
        object, Help(f"The policy to value, if not the best: {_ACTING}", "POLICY", python=_ACTING_OBJECTS)
    ]
    epsilon: Annotated[
        float, Help("Act at random with this probability. With no policy, find the best that does.", "E", 0.0)
    ]
    states_out: StatesOut
    actions_out: ActionsOut
    policy_out: Annotated[File | None, Help("Write the policy.", "FILE")]
