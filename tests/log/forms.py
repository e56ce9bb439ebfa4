"""One log in the forms that people keep logs in, and what `estimate` must say of each."""

import polars as pl
import pytest
from textbook import estimates, random_log, samples

import mclog

GAMMA = 0.9
WORKED = pl.DataFrame(
    {
        "episode": [1, 1, 1, 2, 3, 3],
        "step": [0, 1, 2, 0, 0, 1],
        "state": ["A", "A", "B", "A", "B", "A"],
        "action": ["go", "go", "stop", "stop", "go", "stop"],
        "reward": [1.0, 1.0, 2.0, 0.0, -1.0, 4.0],
        "behavior_prob": [0.5, 0.5, 0.25, 0.5, 0.75, 0.5],
        "target_prob": [0.8, 0.8, 0.5, 0.2, 0.5, 0.2],
    }
)
POLICY = pl.DataFrame(
    {"state": ["A", "A", "B", "B"], "action": ["go", "stop"] * 2, "prob": [0.8, 0.2, 0.5, 0.5]}
)
LOG = random_log(5, episodes=30)
step, episode = pl.col("step"), pl.col("episode")
LAST = step == step.max().over("episode")


def assert_worked(log, **options):
    result = mclog.estimate(log, **options)
    assert result.target.value == pytest.approx(3.677419)
    assert sorted(result.states["value"]) == pytest.approx([2.117647, 3.729730])
    return result


def assert_right(source, log=LOG, **options):
    """`source`, read with these options, gives what the textbook's loop gives for `log`."""
    result = mclog.estimate(source, gamma=GAMMA, **options)
    policy, by_state, *_ = samples(log, GAMMA)
    assert (result.episodes, result.steps) == (len(policy), log.height)
    assert result.behavior.value == pytest.approx(estimates(policy)["mean_return"], rel=1e-9)
    assert result.target.estimates["weighted"] == pytest.approx(estimates(policy)["weighted"], rel=1e-9)
    values = sorted(estimates(pairs)["weighted"] for pairs in by_state.values())
    assert sorted(result.states["weighted"]) == pytest.approx(values, rel=1e-9)
    return result


def shuffled(log):
    return log.sample(fraction=1, shuffle=True, seed=0)


def saved(folder, *parts):
    """Parquet files of small row groups, in a folder of their own."""
    (folder := folder / "parts").mkdir()
    for number, part in enumerate(parts, 9):
        part.write_parquet(folder / f"part-{number}.parquet", row_group_size=9)
    return folder


def with_closing_rows(log, **cells):
    closing = log.filter(LAST).select("episode", step + 1, "state", **cells)
    return pl.concat([log, closing], how="diagonal_relaxed").sort("episode", "step")


def _all_chances(name):
    return pl.concat_list(pl.when(pl.col("action") == a).then(name).otherwise(0.01) for a in range(3)).alias(
        name
    )


_ENDED = LOG.with_columns(terminated=LAST & (episode % 3 > 0), truncated=LAST & (episode % 3 == 0))
_EITHER = pl.col("terminated") | pl.col("truncated")
_LATE = with_closing_rows(LOG).with_columns(pl.col("reward").shift().over("episode"))
# The action and the reward of a last row are there, and mean nothing.
RLDS = with_closing_rows(LOG, action=0, reward=9.0).with_columns(
    is_first=step == 0, is_last=LAST, is_terminal=LAST & (episode % 3 > 0)
)
NO_IDS = _ENDED.drop("episode", "step")
_CLOCK = pl.datetime(2024, 1, 31, 22) + pl.duration(hours=step**2)
_OTHER_NAMES = ["Episode ID", " T", "Obs", "actions", "REWARDS", "propensity-score", "targetProb"]
# Each is LOG, with the options that read it. Those in ORDERED mean nothing in another order.
ANY_ORDER = {
    "plain": (LOG, {}),
    "other names": (LOG.rename(dict(zip(LOG.columns, _OTHER_NAMES, strict=True))), {}),
    "flags": (_ENDED, {}),
    "flags as numbers": (LOG.with_columns(done=LAST.cast(pl.Int8)), {}),
    "time limits alone": (_ENDED.drop("terminated"), {}),
    "steps from 1": (LOG.with_columns(step + 1), {}),
    "running steps": (LOG.with_columns(step=pl.int_range(pl.len())), {}),
    "decimal steps": (LOG.cast({"step": pl.Decimal(38, 0), "episode": pl.Decimal(38, 0)}), {}),
    "text ids": (LOG.with_columns(episode=pl.format("run {}", episode)), {}),
    "huge ids": (LOG.with_columns(episode + 2**62), {}),
    "ids in two columns": (
        LOG.with_columns(day=episode // 4, episode=episode % 4),
        {"episode": "day,episode"},
    ),
    "time": (LOG.with_columns(timestamp=_CLOCK).drop("step"), {}),
    "time as text": (LOG.with_columns(at=_CLOCK.dt.strftime("%d/%m/%Y %I:%M %p"), step=1), {"time": "at"}),
    "cost": (LOG.with_columns(loss=-pl.col("reward"), reward=7), {"cost": "loss"}),
    "logarithms": (
        LOG.with_columns(pl.col("^.*_prob$").log()).rename(
            {"behavior_prob": "log_prob", "target_prob": "new"}
        ),
        {"target_logp": "new"},
    ),
    "both kinds": (LOG.with_columns(action_logp=pl.col("behavior_prob").log().cast(pl.Float32)), {}),
    "twins": (LOG.with_columns(eps_id=episode).rename({"episode": "episode_id"}), {}),
    "lists": (LOG.with_columns(_all_chances("behavior_prob"), _all_chances("target_prob")), {}),
    "closing rows": (with_closing_rows(LOG), {}),
    "closing rows with 0": (with_closing_rows(LOG, reward=0.0), {}),
    "closing rows with the flag": (with_closing_rows(LOG.with_columns(done=False), done=True), {}),
    "closing rows after the flag": (with_closing_rows(LOG.with_columns(done=LAST), done=True), {}),
    "closing rows on some": (
        with_closing_rows(LOG, reward=0.0).filter(pl.col("action").is_not_null() | (episode % 3 > 0)),
        {},
    ),
    "RLDS": (RLDS, {}),
    "LeRobot": (
        LOG.with_columns(LAST.alias("next.done")).rename(
            {
                "episode": "episode_index",
                "step": "timestamp",
                "state": "observation.state",
                "reward": "next.reward",
            }
        ),
        {},
    ),
    "reward on the next row": (_LATE, {"reward_row": "next"}),
    "state in two columns": (
        LOG.with_columns(x=pl.col("state") // 2, value=pl.col("state") % 2, state=0),
        {"state": "x,value"},
    ),
    "bins": (LOG.with_columns(pl.col("state") + step / 10), {"bins": "state=1,2,3,4"}),
    "bins of an element": (
        LOG.with_columns(state=pl.concat_list("reward", pl.col("state") * 0.1)),
        {"bins": {"obs[1]": 5}},
    ),
}
ORDERED = {
    "file order": (LOG.drop("step"), {}),
    "interleaved": (LOG.sort("step", "episode").drop("step"), {}),
    "flags alone": (_ENDED.drop("episode", "step"), {}),
    "D4RL": (NO_IDS.rename({"terminated": "terminals", "truncated": "timeouts"}), {}),
    "d3rlpy": (
        NO_IDS.with_columns(episode_terminals=_EITHER).drop("truncated").rename({"terminated": "terminals"}),
        {},
    ),
    "Gym": (
        NO_IDS.with_columns(pl.when("truncated").then(True).alias("TimeLimit.truncated"), done=_EITHER).drop(
            "terminated", "truncated"
        ),
        {},
    ),
    "RLDS with no ids": (RLDS.drop("episode", "step"), {}),
    "flags and steps": (_ENDED.drop("episode"), {}),
    "flags alone, reward next": (
        _LATE.with_columns(done=LAST).drop("episode", "step"),
        {"reward_row": "next"},
    ),
}
SHUFFLED = {name: (shuffled(log), options) for name, (log, options) in ANY_ORDER.items()}
FORMS = ANY_ORDER | ORDERED
