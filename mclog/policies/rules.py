"""A policy table whose states are rules on the features, such as `age > 40 and country in ["DE", "FR"]`.

The first rule that a state meets applies to it. One that meets none keeps the logging policy.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from mclog.compiled import Bools, Ints
from mclog.errors import MclogError
from mclog.features.encoding import scalars
from mclog.log.batch import Batch
from mclog.log.codes import plain_text
from mclog.log.episodes import ActionProbs, Episodes
from mclog.policies.table import PolicyFile
from mclog.policies.targets import Policy, PolicyTable
from mclog.wording import listed, shown

ALWAYS = "always"
_NAME, _TEXT = r"[^\W\d][\w.\[\]]*", r'"(?:[^"\\]|\\.)*"'
_CONDITION = re.compile(
    rf"\s*(?P<bracket>\()?(?P<feature>{_NAME}|{_TEXT})\s*(?:(?P<test>is missing|is present)"
    rf"|(?P<order><=|>)\s*(?P<number>[-+\d.e]+)(?P<missing> or missing)?"
    rf"|(?P<member>in|not in)\s*(?P<texts>\[\s*(?:{_TEXT}[,\s]*)*\]))(?(bracket)\))\s*(?:and\s(?=\s*\S)|$)"
)


class Condition(NamedTuple):
    """`test` is `<=` or `>` a number, `in` or `not in` a list of texts, `is missing` or `is present`."""

    feature: str
    test: str
    value: Any = None
    or_missing: bool = False

    def __str__(self) -> str:
        name = (
            self.feature
            if re.fullmatch(_NAME, self.feature)
            else json.dumps(self.feature, ensure_ascii=False)
        )
        value = (
            "" if self.value is None else f" {json.dumps(self.value, ensure_ascii=False).removesuffix('.0')}"
        )
        return f"({name} {self.test}{value} or missing)" if self.or_missing else f"{name} {self.test}{value}"

    def holds(self, column: pl.Series) -> Bools:
        """Of a column of numbers or of text. What is missing is in no list."""
        if self.test in ("in", "not in"):
            return column.cast(pl.String).is_in(self.value).fill_null(False).to_numpy() == (self.test == "in")
        missing = (column if column.dtype == pl.String else column.fill_nan(None)).is_null().to_numpy()
        if self.value is None:
            return missing == (self.test == "is missing")
        return np.where(missing, self.or_missing, (column.to_numpy() > self.value) == (self.test == ">"))


Rule = Sequence[Condition]


def rule_text(rule: Rule) -> str:
    return " and ".join(map(str, rule)) or ALWAYS


def _parsed(text: str, policy: str) -> Rule:
    conditions, place = [], 0 if text.strip() != ALWAYS else len(text)
    try:
        while place < len(text) and (match := _CONDITION.match(text, place)):
            feature = json.loads(match["feature"]) if match["feature"][0] == '"' else match["feature"]
            value = (
                float(match["number"]) if match["order"] else match["texts"] and json.loads(match["texts"])
            )
            test = match["test"] or match["order"] or match["member"]
            conditions.append(Condition(feature, test, value, bool(match["missing"])))
            place = match.end()
    except ValueError:
        pass
    if place < len(text) or not text:
        raise MclogError(
            f"{policy}: the rule '{shown(text, 200)}' cannot be read from '{shown(text[place:])}' on. Join "
            'conditions such as x <= 2, (x > 2 or missing), x is missing and c in ["a", "b"] with and.'
        )
    return conditions


@dataclass(frozen=True)
class RuleList:
    """Rules in their order. `numbered` is their file, with each rule's number in place of its text."""

    rules: Sequence[Rule]
    numbered: PolicyFile

    @classmethod
    def of(cls, file: PolicyFile, states: Collection[str]) -> Self | None:
        """None unless the file has a column `rule` that is not one of the state's columns."""
        if "rule" not in file.table.columns or "rule" in states:
            return None
        texts = file.table["rule"].cast(pl.String).fill_null("")
        distinct = texts.unique(maintain_order=True)
        numbered = file.table.with_columns(rule=texts.replace_strict(distinct, range(len(distinct))))
        return cls([_parsed(text, file.name) for text in distinct], replace(file, table=numbered))

    def keys(self, features: pl.DataFrame) -> pl.DataFrame:
        """The number of the first rule that each state meets, or −1."""
        return pl.DataFrame({"rule": first_met(self.rules, features, self.numbered.name)})


def first_met(rules: Sequence[Rule], features: pl.DataFrame, policy: str = "the policy") -> Ints:
    columns = {column.name: column for column in scalars(features)}
    numbers = np.full(features.height, -1)
    for number, rule in enumerate(rules):
        meets = numbers < 0
        for condition in rule:
            meets &= condition.holds(_feature(columns, features, condition, policy))
        numbers[meets] = number
    return numbers


def _feature(
    columns: dict[str, pl.Series], features: pl.DataFrame, condition: Condition, policy: str
) -> pl.Series:
    name = condition.feature
    if name not in columns and name.rpartition("[")[0] in features.columns:  # these vectors are all shorter
        return pl.repeat(None, features.height, dtype=pl.Float64, eager=True)
    if name not in columns:
        raise MclogError(
            f"{policy} has a rule on {shown(name)}, but the state has only {listed(columns, 12)}."
        )
    column = columns[name]
    if condition.value is not None and isinstance(condition.value, list) != (column.dtype == pl.String):
        if column.null_count() < len(column):
            kind = "text" if column.dtype == pl.String else "numbers"
            raise MclogError(
                f"{policy} asks whether {shown(str(condition), 80)}, but that feature holds {kind}."
            )
        return column.cast(pl.Float64)
    return column


@dataclass(frozen=True)
class RulesTarget(Policy):
    """Rules see the numbers behind any bins, so only a batch's features tell what they do."""

    rules: RuleList
    table: PolicyTable  # whose state is the rule's number

    def read(self, episodes: Episodes) -> ActionProbs:
        actions = plain_text(episodes.batch.frame["action"])
        return self.table.of_pairs(self.rules.keys(episodes.batch.features).with_columns(actions))

    def choices(self, batch: Batch) -> pl.DataFrame:
        return self.table.distribution(self.rules.keys(batch.features))
