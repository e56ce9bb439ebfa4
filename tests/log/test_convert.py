"""`convert` changes a log's form, and nothing that any command finds in it."""

import json
import math

import polars as pl
import pytest
from click.testing import CliRunner
from log.forms import FORMS, LAST, LOG, SHUFFLED, WORKED, assert_right, episode, saved, shuffled, step
from polars.testing import assert_frame_equal

import mclog
from mclog import MclogError, UsageError
from mclog.cli.main import main
from mclog.log.layout import Needs
from mclog.log.log import open_log
from mclog.policies.holdout import Fingerprint, Holdout


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.parquet"


class Identity(Fingerprint):
    def __init__(self):
        super().__init__(frozenset())
        self.held_out = set()

    def add(self, batch):
        super().add(batch)
        self.held_out |= set(batch.keys[Holdout(0.5, 3).held_out(batch)])


def identity(source, **options):
    with open_log(source, options) as log:
        found = log.view(Needs(actions=True)).reduce(Identity, sequential=True).summary
    return found.log, found.ids, found.held_out


CASES = FORMS | {f"{name}, shuffled": SHUFFLED[name] for name in ("plain", "time", "ids in two columns")}


@pytest.mark.parametrize("form", CASES)
def test_any_form_becomes_the_one(tmp_path, out, tiny_batches, form, monkeypatch):
    log, options = CASES[form]
    folder = saved(tmp_path, log)
    result = mclog.convert(folder, out, **options)
    monkeypatch.undo()  # only the writing needs tiny batches
    assert (result.episodes, result.steps) == (30, LOG.height)
    assert set(tmp_path.iterdir()) == {folder, out}
    written = pl.read_parquet(out)
    assert written.columns[:5] == ["episode", "step", "state", "action", "reward"]
    assert written["episode"].rle().len() == 30
    assert written.select(step.diff().over("episode") == 1).to_series().all()
    assert_right(out)
    assert identity(out) == identity(folder, **options)


def test_ids_that_no_column_holds(tmp_path, out):
    folder = saved(tmp_path, WORKED, WORKED)
    for options, episodes in (({"ids_per_file": True}, 6), ({"bandit": True}, 12)):
        assert mclog.convert(folder, out, **options).episodes == mclog.estimate(out).episodes == episodes
        assert identity(out) == identity(folder, **options)


def test_other_columns_ids_and_logarithms_are_kept(out):
    log = LOG.drop("target_prob").rename({"behavior_prob": "behavior_logp"})
    log = log.with_columns(
        episode=episode * 10 + 2**60,
        behavior_logp=pl.col("behavior_logp").log() - 800,
        note=pl.when(step > 1).then(pl.lit("=1+1")),
        score=math.nan,
        info=pl.struct(q=pl.concat_list("reward")),
    )
    assert mclog.convert(shuffled(log), out).kept == {name: name for name in ("note", "score", "info")}
    assert_frame_equal(pl.read_parquet(out), log, check_exact=True)


def test_a_column_that_was_set_aside_takes_no_role_in_the_copy(out):
    log = WORKED.drop("target_prob").with_columns(done=False, gain=1.0, source_reward=2)
    result = mclog.convert(log, out, bandit=True, reward="gain")
    assert result.kept == {name: f"source_{name}" for name in ("episode", "step", "done")} | {
        "reward": "source_source_reward",
        "source_reward": "source_reward",
    }
    assert (mclog.estimate(out).episodes, mclog.estimate(out).behavior.value) == (6, 1)


def test_columns_that_differ_between_files(tmp_path, out):
    folder = saved(
        tmp_path, WORKED[:3].with_columns(odd=1), WORKED[3:].with_columns(odd=[1], new=pl.lit("x"))
    )
    result = mclog.convert(folder, out)
    assert pl.read_parquet(out)["new"].to_list() == [None] * 3 + ["x"] * 3
    assert [note.code for note in result.notes] == ["column_left_out"]
    assert "odd" in result.notes[0].message


def test_the_types_of_a_text_file(tmp_path, out):
    rows = [{"eps_id": 1, "reward": 1, "zip": "007", "x": 0.5, "info": {}}] * 2
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mclog.convert(tmp_path / "log.jsonl", out)
    assert pl.read_parquet(out).rows() == [(1, t, 1.0, "007", 0.5, "{}") for t in (0, 1)]


def test_unfinished_episodes_are_kept_unless_dropped(out):
    log = WORKED.with_columns(done=LAST).filter((episode != 1) | (step > 0), (episode != 3) | (step < 1))
    assert mclog.convert(log, out).episodes == 3
    assert mclog.estimate(out, unfinished="drop").unfinished == 2
    assert identity(out) == identity(log)
    assert mclog.convert(log, out, unfinished="keep").command.endswith(" --unfinished keep")
    assert mclog.convert(log, out, unfinished="drop").episodes == 1
    assert pl.read_parquet(out)["episode"].to_list() == [2]
    with pytest.raises(MclogError, match="no episode is finished"):
        mclog.convert(log.filter(episode == 3), out, unfinished="drop")


def test_probabilities_are_checked_only_beside_a_target(out):
    log = WORKED.with_columns(behavior_prob=1.5)
    assert mclog.convert(log.drop("target_prob"), out).steps == 6
    with pytest.raises(MclogError, match="--density"):
        mclog.convert(log, out)
    assert mclog.convert(log, out, density=True).command.endswith(" --density")


def test_a_policy_learned_on_bins_fits_the_copy(out):
    log = LOG.with_columns(pl.col("state") + 0.5)
    policy = pl.DataFrame({"state": ["[-inf, 2)", "[2, inf)"], "action": [0, 1], "bins": '{"state": [2]}'})
    mclog.convert(log, out, bins="state=2,")
    assert mclog.estimate(out, target=policy).target == mclog.estimate(log, target=policy).target
    assert pl.read_parquet(out)["source_state"].equals(log["state"])


def test_nothing_is_replaced_by_mistake(tmp_path, out, tiny_batches):
    WORKED.write_parquet(out)
    with pytest.raises(MclogError, match="is an input"):
        mclog.convert(tmp_path, out)
    with pytest.raises(MclogError, match="reward must be finite"):
        mclog.convert(LOG.with_columns(pl.col("reward") / (episode - 29)), out)
    with pytest.raises(UsageError, match=r"\.parquet"):
        mclog.convert(LOG, tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [out]
    assert pl.read_parquet(out).equals(WORKED)


def test_the_command(tmp_path, out):
    WORKED.rename({"reward": "gain"}).write_csv(tmp_path / "log.csv")
    arguments = ["convert", str(tmp_path / "log.csv"), "--reward", "gain", "-o", str(out)]
    assert "reward = gain" in CliRunner().invoke(main, arguments).stdout
    assert json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)["episodes"] == 3
    assert pl.read_parquet(out).equals(WORKED)
