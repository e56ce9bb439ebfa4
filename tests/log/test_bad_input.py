"""Bad input gets a message with the place, the value and the way out, and never a wrong answer."""

import math
import os
import random

import polars as pl
import pytest
from click.testing import CliRunner
from log.forms import FORMS, LAST, LOG, POLICY, WORKED, assert_right, episode, saved, shuffled, step

import mclog
from mclog import MclogError
from mclog.cli.main import main
from mclog.io.output import write_tables

TRIALS = int(os.environ.get("MCLOG_DAMAGE_TRIALS", 40))


def changed(column, value, row=1, log=WORKED):
    return log.with_columns(log[column].clone().scatter(row, value))


def refusal(tmp_path, *arguments):
    """What the command says, having written nothing."""
    out = tmp_path / "states.csv"
    result = CliRunner().invoke(main, ["estimate", *map(str, arguments), "--states-out", str(out)])
    assert (result.exit_code, result.stdout, out.exists()) == (1, "", False)
    assert result.stderr.startswith("Error: ")
    return " ".join(result.stderr.split())


PLACE = "episode 1, step 1"
FAULTS = [
    (WORKED.drop("reward"), ["no reward column", "Columns: episode, step, state", "--reward COL"]),
    (WORKED.drop("episode"), ["no episode column", "--bandit"]),
    (WORKED.drop("behavior_prob"), ["no behavior_prob column", "--behavior-prob COL", "--behavior-prob 0.5"]),
    (WORKED.drop("reward", "episode"), ["no reward column", "--reward COL", "--episode COL", "--bandit"]),
    (changed("reward", None), ["reward must not be null", "If that means no reward, fill in 0"]),
    *((changed(name, None), [f"{name} must not be null", "value null"]) for name in WORKED.columns),
    *((changed(name, math.nan), [f"{name} must not be null or NaN", PLACE]) for name in WORKED.columns[4:]),
    (changed("reward", -math.inf), ["reward must be finite", PLACE, "value -inf"]),
    (changed("behavior_prob", 0), ["behavior_prob must be in (0, 1]", PLACE, "value 0"]),
    (changed("behavior_prob", -0.69), [PLACE, "value -0.69", "--behavior-logp behavior_prob"]),
    (changed("behavior_prob", 1.5), [PLACE, "value 1.5", "--density"]),
    (changed("target_prob", 1.01), ["target_prob must be in [0, 1]", PLACE]),
    (changed("target_prob", -0.1), ["target_prob must be in [0, 1]", PLACE]),
    (pl.concat([WORKED, WORKED[1]]), ["step must not repeat", PLACE]),
    (WORKED.filter(step != 1), ["no step skipped", "episode 1, step 2"]),
    (WORKED.with_columns(step=step / (step - 2).abs()), ["no step skipped"]),
    (WORKED.with_columns(done=LAST | (episode + step == 1)), ["after an episode's end (done)", PLACE]),
    (
        WORKED.with_columns(timestamp=(step + episode - 1) // 2 + step * (episode - 1)).drop("step"),
        ["timestamp must order", "no tie", "episode 1"],
    ),
    (WORKED.with_columns(timestamp=[1]).drop("step"), ["timestamp is not one time a row"]),
    (WORKED.with_columns(action_logp=-1.0), ["action_logp must be the logarithm of behavior_prob"]),
    (WORKED.with_columns(t=step, timestep=1).drop("step"), ["t and timestep", "must agree", "--step COL"]),
    (WORKED.with_columns(action=step, behavior_prob=[0.5, 0.5]), ["a position", "episode 1, step 2"]),
    (WORKED.with_columns(behavior_prob=[0.5, 0.5]), ["a position, from 0, in the list behavior_prob"]),
    (changed("reward", None, [0, 3, 4]), ["--reward-row next"]),
    (changed("action", None, 2), ["action must not be null", "episode 1, step 2"]),
    (changed("action", None, 2, changed("reward", 0, 2)), ["action must not be null", "episode 1, step 2"]),
]


@pytest.mark.parametrize(("log", "words"), FAULTS, ids=[words[0] for _, words in FAULTS])
def test_a_faulty_log(tmp_path, log, words):
    for rows in (log, log.reverse()):
        rows.write_parquet(tmp_path / "log.parquet")
        message = refusal(tmp_path, tmp_path / "log.parquet")
        assert [word for word in ("log.parquet", *words) if word not in message] == [], message


def test_a_faulty_file(tmp_path):
    path = tmp_path / "log.parquet"
    assert "no such file" in refusal(tmp_path, path)
    path.touch()
    assert "is empty" in refusal(tmp_path, path)
    WORKED.clear().write_parquet(path)
    assert "no rows" in refusal(tmp_path, path)
    WORKED.write_parquet(path)
    assert "given twice" in refusal(tmp_path, path, path)
    path.write_bytes(path.read_bytes()[:-20])
    assert "cut off" in refusal(tmp_path, path)


@pytest.mark.parametrize("log", [WORKED, WORKED.drop("step"), WORKED.with_columns(done=LAST).drop("step")])
def test_files_that_reuse_ids(tmp_path, log):
    message = refusal(tmp_path, saved(tmp_path, log, log.with_columns(pl.col("reward") * 2)))
    assert "part-10.parquet" in message
    assert "--ids-per-file" in message


@pytest.mark.parametrize("log", [LOG, LOG.drop("step"), LOG.with_columns(done=LAST).drop("step")])
def test_files_that_repeat_earlier_rows_are_not_taken_for_new_episodes(tmp_path, log):
    message = refusal(tmp_path, saved(tmp_path, log[:41], log[:83], log))
    assert "repeat one another's rows" in message
    assert "--ids-per-file" not in message


def test_a_step_that_is_no_counter_is_blamed_before_the_files(tmp_path):
    log = shuffled(LOG.with_columns(sequence_number=step, step=1))
    assert "--time sequence_number" in refusal(tmp_path, saved(tmp_path, log[:60], log[60:]))


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (changed("prob", 0.1, log=POLICY), "must sum to 1, but do not in 1 state (first: state=A"),
        (pl.concat([POLICY, POLICY[3]]), "must come once"),
        (POLICY[:2], "lacks 1 state"),
    ],
)
def test_a_faulty_policy(tmp_path, policy, words):
    write_tables({tmp_path / "log.csv": WORKED, tmp_path / "policy.csv": policy})
    assert words in refusal(tmp_path, tmp_path / "log.csv", "--target", tmp_path / "policy.csv")


def test_faults_are_counted_over_all_batches(tmp_path, tiny_batches):
    log = LOG.with_columns(reward=pl.when((step > 0) | (episode < 4)).then("reward"))
    assert "26 rows break that (first: episode 4, step 0" in refusal(tmp_path, saved(tmp_path, log))


def test_a_reward_is_never_dropped_with_the_first_row():
    with pytest.raises(MclogError, match="must be null or 0 on an episode's first row"):
        mclog.estimate(WORKED, reward_row="next")


def test_hostile_names_stay_text_in_the_terminal(tmp_path):
    log = WORKED.with_columns(pl.col("state").replace({"A": "[red]x", "B": "\x1b[2J"}))
    log.write_parquet(path := tmp_path / "log.parquet")
    shown = CliRunner().invoke(main, ["estimate", str(path)], color=True).stdout
    assert "[red]x" in shown
    assert "\\x1b[2J" in shown
    assert "state=\\x1b[2J" in refusal(
        tmp_path, path, "--target", saved(tmp_path, POLICY[:2].with_columns(state=pl.lit("[red]x")))
    )


def _damaged(log, draw):
    """One change that either means nothing, or that the log itself gives away."""
    row, name = draw.randrange(log.height), draw.choice(LOG.columns)
    match draw.randrange(7):
        case 0:
            return changed(name, None, row, log)
        case 1:
            return changed(name, math.nan, row, log.cast({name: pl.Float64}))
        case 2:
            return changed(draw.choice(LOG.columns[4:]), draw.choice([math.inf, -math.inf]), row, log)
        case 3:
            return pl.concat([log, log.slice(row, draw.randint(1, 20))])
        case 4:
            # A lost head or tail leaves an unfinished episode, which is no fault.
            inner = log.select((step > 0) & ~pl.col("done")).to_series().arg_true()
            return log.filter(pl.int_range(pl.len()) != draw.choice(inner.to_list()))
        case 5:
            return changed("step", draw.choice([-3, 0, 1, 50]), row, log) if not log["done"][row] else log
    return log.cast({name: pl.String})


@pytest.mark.parametrize("seed", range(TRIALS))
def test_damaged_rows_give_the_right_answer_or_an_error(tmp_path, tiny_batches, seed):
    draw = random.Random(seed)
    log = _damaged(LOG.with_columns(done=LAST), draw)
    log, cut = draw.choice([log, shuffled(log)]), draw.randrange(log.height)
    try:
        assert_right(saved(tmp_path, log[:cut], log[cut:]))
    except MclogError as error:
        assert "part" in str(error)


JUNK = [None, "", "x", "-1", "0", "2", "1e999", "NaN", "1e308", "[0.5, 0.5]", "[]", "{}", "true", "1,5"]
JUNK += ["2024-01-01", "9" * 30, str(2**63 - 1), str(-(2**63)), "\x1b", '"', "0.5"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(TRIALS))
def test_junk_in_any_form_raises_nothing_else(tmp_path, seed):
    draw = random.Random(seed)
    log, options = FORMS[draw.choice(list(FORMS))]
    write_tables({(path := tmp_path / "log.csv"): log})
    log = pl.read_csv(path, infer_schema=False)
    for _ in range(draw.randint(1, 2)):
        rows = draw.choice([[0], [draw.randrange(log.height)], [log.height - 1], list(range(log.height))])
        log = changed(draw.choice(log.columns), draw.choice(JUNK), rows, log)
    write_tables({(path := tmp_path / draw.choice(["log.csv", "log.jsonl", "log.parquet"])): log})
    try:
        result = mclog.estimate(path, **options)
    except MclogError as error:
        assert path.name in str(error)
    else:
        assert 0 < result.steps <= log.height


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl", ".arrow"])
def test_a_cut_file_gives_whole_episodes_or_an_error(tmp_path, suffix):
    log = LOG.with_columns(done=LAST)
    write_tables({(path := tmp_path / f"log{suffix}"): log})
    whole = path.read_bytes()
    for length in random.Random(0).sample(range(len(whole)), TRIALS // 4):
        path.write_bytes(whole[:length])
        try:
            episodes = mclog.estimate(path, unfinished="drop").episodes
        except MclogError as error:
            assert path.name in str(error)
        else:
            assert_right(path, log.filter(episode < episodes), unfinished="drop")
