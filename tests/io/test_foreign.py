"""Other tools' logs, made here in the form that those tools write."""

import base64
import gzip
import json
import math
import pickle
import random

import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mclog
from mclog.errors import MclogError, UsageError
from mclog.io import records
from mclog.io.files import find_files
from mclog.io.rllib import refuse_unreadable
from mclog.io.source import detect_tool, open_source


def detect_format(source):
    return detect_tool(find_files(list(map(str, source if isinstance(source, list) else [source]))))


def read(source, form, *columns):
    assert detect_format(source) == form
    return read_as(source, form, *columns)


def read_as(source, form, *columns):
    with open_source(source, form) as opened:
        selection = opened.select(dict.fromkeys(columns or opened.columns, "raw"))
        return pl.concat(frame for part in selection.parts for frame in part.frames())


def lines(path, *objects):
    path.write_text("".join(json.dumps(line) + "\n" for line in objects))
    return path


# RLlib

FIRST = {"eps_id": [7, 7, 3], "t": [0, 1, 0], "obs": [[0, 1], [2, 3], [4, 5]], "actions": [1, 0, 1]}
FIRST |= {"rewards": [1, 2, 3], "dones": [False, True, False], "action_prob": [0.5, 0.25, 0.5]}
SECOND = {"eps_id": [3], "t": [1], "obs": [[6, 7.5]], "actions": [0]}
SECOND |= {"rewards": [0.5], "terminateds": [False], "truncateds": [True], "action_prob": [1]}
BATCHES = [{"type": "SampleBatch"} | batch for batch in (FIRST, SECOND)]
RLLIB_STEPS = {
    "episode": [7, 7, 3, 3],
    "step": [0, 1, 0, 1],
    "state": [[0, 1], [2, 3], [4, 5], [6, 7.5]],
    "action": [1, 0, 1, 0],
    "reward": [1, 2, 3, 0.5],
    "behavior_prob": [0.5, 0.25, 0.5, 1],
    "terminated": [False, True, False, False],
    "truncated": [False, False, False, True],
}


def multi_agent(**policies):
    return {"type": "MultiAgentBatch", "count": 3, "policy_batches": policies}


@pytest.mark.parametrize("frame_bytes", [1, 10**6])
def test_rllib_episodes_share_lines_and_cross_them(tmp_path, monkeypatch, frame_bytes):
    monkeypatch.setattr(records, "_FRAME_TEXT_BYTES", frame_bytes)
    assert read(lines(tmp_path / "out.json", *BATCHES), "rllib").to_dict(as_series=False) == RLLIB_STEPS


def test_rllib_folder_of_compressed_batches_of_one_policy(tmp_path):
    for number, batch in ((2, FIRST), (10, SECOND)):
        (tmp_path / f"output_{number}.json.gz").write_bytes(
            gzip.compress(json.dumps(multi_agent(p=batch)).encode())
        )
    assert read(tmp_path, "rllib").to_dict(as_series=False) == RLLIB_STEPS


def test_rllib_pickled_observations_give_no_state(tmp_path):
    packed = base64.b64encode(pickle.dumps(FIRST["obs"])).decode()
    frame = read(lines(tmp_path / "out.json", BATCHES[0] | {"obs": packed}), "rllib")
    assert frame.columns == [name for name in RLLIB_STEPS if name != "state"]


def test_rllib_dict_observations_become_a_struct(tmp_path):
    path = lines(tmp_path / "out.json", BATCHES[0] | {"obs": {"x": [1, 2, 3], "y": [4, 5, 6]}})
    assert read(path, "rllib")["state"][1] == {"x": 2, "y": 5}


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([multi_agent(a=FIRST, b=FIRST)], "line 1 brings the policies to a, b"),
        ([multi_agent(a=FIRST), multi_agent(b=SECOND)], "line 2 brings the policies to a, b"),
        ([FIRST | {"agent_index": [0, 0, 1]}], "agent_index 1 after 0"),
        ([FIRST, SECOND | {"actions": [0, 1]}], "line 2 has 1 rewards but 2 of actions"),
        ([FIRST, SECOND | {"obs": "packed"}], "line 2 has no readable state"),
        ([FIRST, SECOND | {"actions": ["left"]}], "lines 1 to 2: action mixes kinds"),
        ([SECOND | {"obs": [json.loads("[" * 100 + "]" * 100)]}], "deeper than the limit"),
    ],
)
def test_rllib_refusals(tmp_path, batches, message):
    with pytest.raises(MclogError, match=f"out.json.*{message}"):
        read(lines(tmp_path / "out.json", *batches), "rllib")


def test_rllib_serialised_episodes_are_refused_with_the_setting():
    with pytest.raises(MclogError, match=r"log\.parquet.*output_write_episodes=False"):
        refuse_unreadable(["item"], "log.parquet")
    assert refuse_unreadable(["item", "reward"], "log.parquet") is None


# Vowpal Wabbit

EVENT = {"_label_cost": -1, "_label_probability": 0.8, "_label_Action": 2, "_labelIndex": 1, "a": [2, 1]}
EVENT |= {"c": {"User": [{"city": "Oslo"}], "_multi": [{"_tag": "tea"}, {"_tag": "mate"}]}, "p": [0.8, 0.2]}
OTHER = EVENT | {"_label_cost": 0.5, "_label_probability": 0.2, "_label_Action": 1, "_labelIndex": 0}


def test_vw_events_are_episodes_of_one_step(tmp_path):
    frame = read([lines(tmp_path / "a.json", EVENT, OTHER), lines(tmp_path / "b.json", EVENT)], "vw")
    assert frame["episode"].n_unique() == 3
    assert frame.drop("episode").head(2).to_dict(as_series=False) == {
        "step": [0, 0],
        "action": [2, 1],
        "reward": [1, -0.5],
        "behavior_prob": [0.8, 0.2],
        "terminated": [True, True],
        "action_id": ["mate", "tea"],
        "available": [[1, 2], [1, 2]],
        "c.User.city": ["Oslo", "Oslo"],
    }


@pytest.mark.parametrize("label", [0.8, 0.08])
def test_vw_uniform_dropping_leaves_the_probability_of_the_action(tmp_path, label):
    path = lines(tmp_path / "a.json", *[EVENT | {"pdrop": 0.9, "_label_probability": label}] * 2)
    assert read(path, "vw")["behavior_prob"].to_list() == [0.8, 0.8]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (EVENT | {"pdrop": 1}, "pdrop 1, which must be in"),
        (EVENT | {"_skipLearn": True}, "never carried out"),
        ({"RewardValue": 1.0, "EventId": "x"}, "joined to no event"),
        ([{"Offset": "1"}], "checkpoint"),
        ({"_outcomes": [], "c": {}}, "CCB or slates"),
        ({"_label_ca": {"cost": 1}}, "continuous action"),
        (EVENT | {"_labelIndex": 2}, "must name one action"),
        (EVENT | {"_label_probability": 0.2}, "give action 2 the probability 0.8"),
        (EVENT | {"_label_cost": None}, "not a number"),
    ],
)
def test_vw_refusals(tmp_path, line, message):
    with pytest.raises(MclogError, match=f"a.json: line 2 .*{message}"):
        read(lines(tmp_path / "a.json", EVENT, line), "vw")


def test_vw_pdrop_is_compared_across_files(tmp_path):
    lines(tmp_path / "a.json", EVENT)
    assert "sample_weight" not in read(tmp_path, "vw").columns
    lines(tmp_path / "b.json", OTHER | {"pdrop": 0.75})
    assert read(tmp_path, "vw")["sample_weight"].to_list() == [1, 4]
    assert mclog.estimate(tmp_path).behavior.value == pytest.approx((1 - 4 * 0.5) / 5)


def test_vw_labels_in_any_case_and_form(tmp_path):
    plain = {"_labelIndex": 1, "_label_Action": 2, "_label_Cost": 3, "_label_Probability": 0.25}
    nested = {"_label": {"Action": 1, "Cost": -1, "Probability": 0.5}}
    path = lines(tmp_path / "a.json", *[line | {"age": 5, "_multi": [{}, {}]} for line in (plain, nested)])
    frame = read(path, "vw", "action", "reward", "behavior_prob", "available", "c.age")
    assert frame.rows() == [(2, -3, 0.25, [1, 2], 5), (1, 1, 0.5, [1, 2], 5)]


def test_vw_apprentice_logs_give_the_observed_cost_and_score_no_target(tmp_path):
    events = [EVENT | {"_label_cost": cost, "_original_label_cost": -3} for cost in (-3, 0)]
    assert mclog.estimate(lines(tmp_path / "a.json", *events)).behavior.value == 3
    with pytest.raises(MclogError, match=r"line 2 .*apprentice mode"):
        mclog.estimate(tmp_path / "a.json", target="uniform")


@pytest.mark.parametrize("action", ["action", "action_id"])
def test_vw_uniform_keeps_to_each_event_s_candidates(tmp_path, action):
    events = [
        {"_label_cost": -(count == 2), "_label_probability": 1 / count, "_label_Action": chosen}
        | {"c": {"_multi": [{"_tag": f"item {count}.{n}"} for n in range(count)]}}
        for count in (2, 2, 4)
        for chosen in range(1, count + 1)
    ]
    result = mclog.estimate(lines(tmp_path / "a.json", *events), target="uniform", action=action)
    assert result.target.estimates["ordinary"] == pytest.approx(0.5)


def test_vw_an_item_that_is_a_candidate_twice_has_both_probabilities(tmp_path):
    event = EVENT | {"a": [2, 1, 3], "p": [0.8, 0.15, 0.05], "c": {"_multi": [{"_tag": t} for t in "abb"]}}
    with open_source(lines(tmp_path / "a.json", event)) as source:
        (part,) = source.select({"action_id": "label", "behavior_prob": "number", "available": "raw"}).parts
        assert next(part.frames()).rows() == [("b", pytest.approx(0.85), ["a", "b"])]


CB = "2:-1:0.5 |User city=Oslo  age:30\n\n1 3:0.5:2.5e-1 'tag |User city=Rome\r\n2:0:1 tag| x\n"
CB_ADF = """shared |User city=Oslo age:30
|Item tea
0:-1:0.5 |Item mate

shared |User city=Rome
a|Item tea
|Item mate
0:0.5:0.25 b|Item cocoa


"""


def test_vw_text_with_a_line_for_each_event(tmp_path):
    (tmp_path / "train.dat").write_text(CB)
    assert read(tmp_path, "vw").drop("episode", "step", "terminated").to_dict(as_series=False) == {
        "action": [2, 3, 2],
        "reward": [1, -0.5, 0],
        "behavior_prob": [0.5, 0.25, 1],
        "available": [[1, 2, 3], [1, 3], [1, 2, 3]],
        "state": ["User city=Oslo age:30", "User city=Rome", "x"],
        "c.User.city": ["Oslo", "Rome", None],
        "c.User.age": [30, None, None],
    }


@pytest.mark.parametrize("shared", [True, False])
def test_vw_text_with_a_line_for_each_action(tmp_path, shared):
    kept = [line for line in CB_ADF.splitlines() if shared or not line.startswith("shared")]
    (tmp_path / "a.vw.gz").write_bytes(gzip.compress("\n".join(kept).encode()))
    frame = read(tmp_path, "vw")
    assert frame["action", "reward", "behavior_prob", "available"].rows() == [
        (2, 1, 0.5, [1, 2]),
        (3, -0.5, 0.25, [1, 2, 3]),
    ]
    assert ("c.User.city" in frame.columns) == shared


def test_vw_text_events_need_no_shared_line(tmp_path):
    (tmp_path / "a.ldf").write_text(CB_ADF.replace("shared |User city=Rome\n", ""))
    assert read(tmp_path, "vw")["state"].to_list() == ["User city=Oslo age:30", ""]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CB_ADF.replace("mate\n\n", "mate\n"), "line 1 starts an event with 2 labels"),
        (CB_ADF.replace("0:0.5:0.25", ""), "line 5 starts an event with 0 labels"),
        (CB + "1:2 | x", "line 5 has the label 1:2,"),
        (CB + "1:2:0.5 2:0:0.5 | x", "line 5 starts an event with 2 labels"),
        ("ccb shared | s\nccb action | a\nccb slot 0:1:0.5 | d", "line 1 starts a CCB"),
    ],
)
def test_vw_text_refusals(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(MclogError, match=f"a.txt: {message}"):
        read(tmp_path, "vw")


# Minari

EPISODES = {
    2: {"observations": [5, 6, 7], "actions": [1, 0], "rewards": [0.0, 1.0], "probs": [math.nan, 0.25, 0.5]},
    10: {"observations": [8, 9], "actions": [1], "rewards": [-1.0], "probs": [math.nan, 0.75]},
}
MINARI_STEPS = {
    "episode": [2, 2, 10],
    "step": [0, 1, 0],
    "state": [{"state_0": total, "state_1": [total, 0.5]} for total in (5, 6, 8)],
    "action": [1, 0, 1],
    "reward": [0, 1, -1],
    "terminated": [False, True, True],
    "truncated": [False] * 3,
    "behavior_prob": [0.25, 0.5, 0.75],
}


def data_set(folder, storage):
    data = folder / "data"
    data.mkdir(parents=True)
    (data / "metadata.json").write_text(json.dumps({"data_format": storage}))
    for number, episode in EPISODES.items():
        steps, totals = len(episode["rewards"]), episode["observations"]
        arrays = {key: np.array(episode[key]) for key in ("actions", "rewards")}
        arrays |= {"terminations": np.arange(steps) == steps - 1, "truncations": np.zeros(steps, bool)}
        vectors = [[total, 0.5] for total in totals]
        if storage == "hdf5":
            arrays |= {"observations/_index_0": totals, "observations/_index_1": vectors}
            with h5py.File(data / "main_data.hdf5", "a") as file:
                for key, values in (arrays | {"infos/action_prob": episode["probs"]}).items():
                    file[f"episode_{number}/{key}"] = values
            continue
        state = pa.StructArray.from_arrays([totals, pa.array(vectors, pa.list_(pa.float32(), 2))], ["0", "1"])
        infos = [{"action_prob": prob, "prob": 1.0} for prob in episode["probs"]]
        padded = {key: np.pad(values, (0, 1)) for key, values in arrays.items()}
        table = pa.table({"observations": state, **padded, "infos": infos})
        (data / str(number)).mkdir()
        (data / f"{number}/metadata.json").write_text(json.dumps({"id": number, "total_steps": steps}))
        if storage == "parquet":
            pq.write_table(table, data / f"{number}/part-0.parquet")
        else:
            with pa.ipc.new_file(data / f"{number}/part-0.arrow", table.schema) as writer:
                writer.write(table)
    return folder


@pytest.mark.parametrize(
    ("storage", "named", "steps"),
    [
        *[
            (storage, named, 3)
            for storage in ("hdf5", "parquet", "arrow")
            for named in (".", "set", "set/data")
        ],
        ("hdf5", "set/data/main_data.hdf5", 3),
        ("parquet", "set/data/*/*.parquet", 3),
        ("parquet", "set/data/2", 2),
        ("parquet", "set/data/2/part-0.parquet", 2),
    ],
)
def test_minari_by_any_name_has_no_padded_step(tmp_path, storage, named, steps):
    data_set(tmp_path / "set", storage)
    frame = read(tmp_path / named, "minari", *MINARI_STEPS)
    assert frame.to_dict(as_series=False) == {name: cells[:steps] for name, cells in MINARI_STEPS.items()}


def test_minari_episode_copied_out_of_its_folder(tmp_path):
    path = (data_set(tmp_path / "set", "parquet") / "data/2/part-0.parquet").rename(tmp_path / "one.parquet")
    assert read(path, "minari")["reward"].to_list() == [0, 1]


def test_minari_episode_without_its_last_row_is_refused(tmp_path):
    path = data_set(tmp_path, "parquet") / "data/2/part-0.parquet"
    pq.write_table(pq.read_table(path).slice(0, 2), path)
    with pytest.raises(MclogError, match="cut off or out of order"):
        read(tmp_path, "minari")


@pytest.mark.parametrize("storage", ["parquet", "arrow"])
def test_minari_infos_from_numpy_are_lists_of_one(tmp_path, storage):
    for path in data_set(tmp_path, storage).rglob(f"*.{storage}"):
        rows = (pl.read_parquet if storage == "parquet" else pl.read_ipc)(path.read_bytes())
        rows = rows.with_columns(infos=pl.struct(pl.concat_arr(pl.col("infos").struct["action_prob"])))
        (rows.write_parquet if storage == "parquet" else rows.write_ipc)(path)
    assert read(tmp_path, "minari")["behavior_prob"].to_list() == MINARI_STEPS["behavior_prob"]


def replaced(folder, key, values):
    with h5py.File(data_set(folder, "hdf5") / "data/main_data.hdf5", "a") as file:
        del file["episode_10"], file[f"episode_2/{key}"]
        file[f"episode_2/{key}"] = values
    return folder


@pytest.mark.parametrize("probs", [[1.0, 0.25, 0.5], [0.25, 0.5], [0.25, 0.5, math.nan]])
def test_minari_infos_line_up_with_their_actions(tmp_path, probs):
    assert read(replaced(tmp_path, "infos/action_prob", probs), "minari")["behavior_prob"].to_list() == [
        0.25,
        0.5,
    ]


def test_minari_images_give_no_state_and_text_does(tmp_path):
    assert (
        "state" not in read(replaced(tmp_path / "a", "observations", np.zeros((3, 84, 84))), "minari").columns
    )
    assert read(replaced(tmp_path / "b", "observations", ["x", "é", "z"]), "minari")["state"].to_list() == [
        "x",
        "é",
    ]


def test_minari_arrays_of_other_lengths_are_refused(tmp_path):
    with pytest.raises(MclogError, match="episode 2 has 2 rewards but 3 of actions"):
        read(replaced(tmp_path, "actions", [1, 0, 0]), "minari")


# All of them


def test_plain_tables_are_not_taken_for_other_formats(tmp_path):
    names = ("observations", "actions", "rewards", "terminations", "truncations")
    frame = pl.DataFrame([(0, 1, 1.0, True, False)] * 3, schema=names, orient="row")
    frame.write_parquet(tmp_path / "log.parquet")
    lines(tmp_path / "log.jsonl", {"eps_id": 1, "rewards": 1, "note": json.dumps(EVENT | BATCHES[0])})
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    (tmp_path / "log.txt").write_text("at|reward\n10:30:01|1\n")
    for source in tmp_path.iterdir():
        assert detect_format(source) is None


def test_a_format_needs_its_own_files(tmp_path):
    path = lines(tmp_path / "a.json", EVENT)
    for form in ("rllib", "minari"):
        with pytest.raises(MclogError, match=r"a\.json"):
            read_as(path, form)
    with pytest.raises(UsageError, match="rllib, minari, vw"):
        open_source(path, "d4rl")


def mutated(value, rng):
    """A JSON value with one part, at any depth, removed or replaced."""
    if isinstance(value, list | dict) and value and rng.random() < 0.8:
        value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(value[key], rng)
        if rng.random() < 0.15:
            del value[key]
        return value
    return rng.choice(
        [None, True, -1, 2**70, 10**400, 0.5, math.nan, "x", "\ud800", [], {}, [[1]], {"a": [1]}]
    )


@pytest.mark.parametrize("storage", ["rllib", "vw", "hdf5", "parquet", "arrow"])
def test_damaged_files_give_rows_or_a_message(tmp_path, storage):
    rng = random.Random(5)
    objects = {"rllib": BATCHES, "vw": [EVENT, OTHER]}.get(storage)
    path = (
        lines(tmp_path / "a.json", *objects)
        if objects
        else min(data_set(tmp_path, storage).rglob(f"*.{storage}"))
    )
    whole, refused = path.read_bytes(), 0
    for attempt in range(120 if objects else 40):
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + (rng.randbytes(1) + whole[at + 1 :] if attempt % 4 else b""))
        if objects and attempt % 2:
            lines(path, *(mutated(line, rng) for line in objects))
        try:
            detect_format(tmp_path)
            assert read_as(tmp_path, storage if objects else "minari").height <= 4
        except MclogError:
            refused += 1
    assert refused >= 10
