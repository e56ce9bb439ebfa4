"""Setting policies against a log: which columns are read, and which episodes may score a learned policy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mclog.log.episodes import Blank
from mclog.log.intake import Intake
from mclog.log.layout import Needs
from mclog.log.log import Log, View
from mclog.log.sample import Accumulators, Sample
from mclog.policies.behavior import behavior_policy, fits_behavior
from mclog.policies.holdout import Fingerprint
from mclog.policies.specs import TargetSpec
from mclog.policies.targets import PolicyTable


def view_for(log: Log, choices: Sequence[TargetSpec], needs: Needs) -> View:
    """The log with the columns in `needs`, and with those that these targets and their weights need."""
    weighed, estimated = bool(choices) or needs.behavior, bool(log.reading.get("estimate_behavior"))
    if any(choice.needs.features for choice in choices):
        needs = replace(needs, states=False)  # a model may take missing values
    for choice in choices:
        needs |= choice.needs
    if weighed:  # the test of the probabilities looks at the states and actions
        needs = replace(needs, behavior=not estimated) | Needs(unchecked_labels=True, actions=estimated)
    view = log.view(needs)
    if weighed and estimated and log.has_states:
        return log.view(needs | (Needs(features=True) if fits_behavior(view) else Needs(states=True)))
    return view


def bound(view: View, choices: Sequence[TargetSpec], gamma: float, seed: int, *, weighed: bool) -> Sample:
    """A view's episodes under these targets. The logging policy is bound only if they are `weighed`."""
    behavior = behavior_policy(view, seed) if weighed else None
    return Sample(view, gamma, seed, [replace(c.bind(view), name=c.name) for c in choices], behavior)


def first_pass(
    sample: Sample, blanks: Mapping[Any, Blank], missing_states: str, *, faults_allowed: bool = False
) -> tuple[Sample, Intake[Accumulators]]:
    """Fill the accumulators, and give the sample the codes of the states and pairs that were met.

    Only the whole log can show that a table's `Hit` means the log's `hit`, which takes a second pass.
    """
    log, intake = sample.view.log, sample.examine(blanks)
    if not faults_allowed:
        log.admit(intake)
    codes, targets = intake.summary.codes, sample.targets
    if codes.pairs.count and any(isinstance(target, PolicyTable) for target in targets):
        pairs = codes.pair_labels()
        targets = [
            t.settled(pairs, log.name, missing_states) if isinstance(t, PolicyTable) else t for t in targets
        ]
    if all(new is old for new, old in zip(targets, sample.targets, strict=True)):
        return replace(sample, codes=codes), intake
    return first_pass(replace(sample, targets=targets), blanks, missing_states, faults_allowed=faults_allowed)


def learned_here(choices: Sequence[TargetSpec], fingerprint: Fingerprint) -> list[int]:
    """The numbers of the targets that were learned from episodes of this log."""
    origins = [choice.learned_from for choice in choices]
    return [place for place, origin in enumerate(origins) if origin and origin.shares_episodes(fingerprint)]


def held_out(sample: Sample, choices: Sequence[TargetSpec], fingerprint: Fingerprint) -> Sample:
    """The episodes that none of the targets was learned from."""
    log = sample.view.log.name
    splits = [c.learned_from.unseen(fingerprint, c.name, log) for c in choices if c.learned_from]
    return replace(sample, filters=[split.held_out for split in dict.fromkeys(splits) if split])
