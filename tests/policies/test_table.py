"""Policy tables: their layouts, their probabilities, and the messages for those that are not policies."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mclog.errors import MclogError
from mclog.policies.table import load_policy

TEXT, INT = pl.String(), pl.Int64()
STATE = pl.Schema({"state": TEXT})
MIXED = [("A", "go", 0.75), ("A", "stop", 0.25), ("B", "go", 1.0)]


@pytest.fixture
def typed(tmp_path):
    def read(text, states=STATE, action=TEXT, action_name="action"):
        (tmp_path / "policy.csv").write_text(text.replace("|", "\n"), encoding="utf-8")
        return load_policy(tmp_path / "policy.csv").typed(pl.Schema(states), action, action_name)

    return read


def rows(policy):
    return policy.frame.filter(pl.col("prob") > 0).drop("keep_behavior").rows()


@pytest.mark.parametrize(
    "text",
    [
        "state,action,prob|A,go,0.75|A,stop,0.25|B,go,1",
        " State ,ACTION,Probability|A,go,0.75|A,stop,0.25|B,go,1",
        "obs,actions,p,note|A,go,75%,x|A,stop,25%,|B,go,100%,",
        "state,action,Probability (%)|A,go,75|A,stop,25|B,go,100",
        "state;action;prob|A;go;0,75|A;stop;0,25|B;go;1",
        "state,action,prob|A,go,3/4|A,stop,1/4|B,go,1",
        "state,go,stop|A,0.75,0.25|B,1,0",
        "state,go,stop,Total,comment|A,75,25,100,mostly|B,100,,100,always",
        "My policy||state,action,prob|A,go,0.75||A,stop,0.25|B,go,1|,,",
    ],
)
def test_ways_of_typing_one_policy(typed, text):
    assert rows(typed(text)) == MIXED


@pytest.mark.parametrize(
    "source",
    [
        {"A": {"go": 0.75, "stop": 0.25}, "B": "go"},
        {"state": ["A", "A", "B"], "action": ["go", "stop", "go"], "prob": [0.75, 0.25, 1]},
        pl.DataFrame(
            MIXED, schema={"state": pl.Categorical, "action": TEXT, "prob": pl.Float32}, orient="row"
        ),
        pl.DataFrame(MIXED, schema=["state", "action", "prob"], orient="row").to_arrow(),
        pd.DataFrame({"go": [0.75, 1], "stop": [0.25, None]}, index=pd.Index(["A", "B"], name="state")),
    ],
)
def test_dicts_and_frames(source):
    assert rows(load_policy(source).typed(STATE, TEXT)) == MIXED


def test_columns_take_the_names_of_the_log(typed):
    for header in ("hand,move", "state,action", "observation,Move"):
        policy = typed(f"{header}|12,hit|20,stick", {"hand": INT}, action_name="move")
        assert policy.frame.columns == ["hand", "action", "prob", "keep_behavior"]
        assert rows(policy) == [(12, "hit", 1), (20, "stick", 1)]


@pytest.mark.parametrize("header", ["0,1", "p_0,p_1", "P(0),P(1)", "Action 0,Action 1"])
def test_wide_headers_that_are_numbers(typed, header):
    assert rows(typed(f"state,{header}|A,0.5,0.5|B,0,1", action=INT)) == [
        ("A", 0, 0.5),
        ("A", 1, 0.5),
        ("B", 1, 1),
    ]


@pytest.mark.parametrize(
    "source",
    [
        {(13, True): 1},
        {(np.int64(13), np.bool_(True)): {np.int32(1): np.float32(1)}},
        pl.DataFrame({"state": [{"ace": True, "total": 13}], "action": [1]}),
        pl.DataFrame({"state": ["(13, True)"], "action": [1]}),
        pl.DataFrame({"state": ['{"ace": true, "total": 13}'], "action": [1]}),
        pl.DataFrame({"ACE": ["TRUE"], "action": [1.0], "total": [13.0]}),
    ],
)
def test_a_state_of_several_columns(source):
    assert rows(load_policy(source).typed(pl.Schema({"total": INT, "ace": pl.Boolean}), INT)) == [
        (13, True, 1, 1)
    ]


def test_a_policy_with_no_state(typed):
    for policy in (
        typed("action,prob|a,0.25|b,0.75", {}),
        typed("a,b|25%,75%", {}),
        load_policy({"a": 0.25, "b": 0.75}).typed(pl.Schema(), TEXT),
    ):
        prob, keep = policy.lookup(pl.DataFrame({"action": ["b", "c", "a"]}))
        assert (prob.tolist(), keep.tolist()) == ([0.75, 0, 0.25], [False] * 3)


@pytest.mark.parametrize(
    ("probs", "sound"),
    [
        ("0.333 0.333 0.333", True),
        ("0.33 0.33 0.33", True),
        ("33 33 33", True),
        ("33.3% 33.3% 33.3%", True),
        ("0.17 0.17 0.17 0.17 0.17 0.17", True),
        ("0.13 0.88", True),
        ("0.5 0.4", False),
        ("0.3 0.3 0.3", False),
        ("0.99", False),
        ("0.333 0.333 0.324", False),
        ("50 40", False),
        ("0 0", False),
        ("0.05 " * 19, False),
    ],
)
def test_sums_may_miss_1_only_by_rounding(typed, probs, sound):
    text = "state,action,prob|" + "|".join(f"A,a{n},{prob}" for n, prob in enumerate(probs.split()))
    if sound:
        assert typed(text).frame["prob"].sum() == pytest.approx(1, abs=1e-15)
    else:
        with pytest.raises(MclogError, match=r"must sum to 1.*state=A, row 1, sum"):
            typed(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state,action,prob|A,go,0.5|A,go,0.5", r"1 repeat \(first: state=A, row 2, action go"),
        ("state,action|A,go|A,stop", "each state must come once.*add a column named prob"),
        ("state,week,action,prob|A,1,go,1|A,2,go,1", "were not used: week"),
        ("state,action,prob|A,go,1.5|A,stop,-0.5", r"in \[0, 1\].*row 1, action go, value 1.5"),
        ("state,action,prob|A,go,nan", r"in \[0, 1\]"),
        ("state,action,prob|A,go,1|B,go,", "prob is empty in 1 row .first: row 2"),
        ("state,action,prob|A,go,0.5|,stop,0.5", "state is empty"),
        ("state,action,prob|A,go,#DIV/0!", "'#DIV/0!' is not a number"),
        ("state,action,prob|A,go,half", "row 1: 'half' is not a number"),
        ("place,action|A,go", "needs a column for state. The policy's columns are: place, action"),
        ("state,move,prob|A,go,1", "no column action. The policy's columns are: state, move, prob"),
        ("state,move|A,go", "no column action"),
        ("state,move,chance|A,1,0.5|A,2,0.5", "read as an action: move, chance"),
        ("state,action,chance|A,go,0.5|A,stop,0.5", "chance could hold probabilities"),
        ("state,action,porb|A,go,80%|B,stop,90%", "porb could hold probabilities"),
        ("state,action,p,probability|A,go,1,1", "could each be prob"),
        ("state,action,prob,keep_behavior|A,go,0.5,true|A,stop,0.5,false", "keep_behavior must be the same"),
        ("state,action,learned_from|A,go,x|B,go,y", "learned_from must be the same"),
        ("state,value,visits,mean_return,greedy_action|A,1,5,1,go", "use mclog improve"),
        ("state,action,value,visits,mean_return|A,go,1,5,1|A,stop,0,3,0", "use mclog improve"),
        ("state,action,prob", "no rows"),
    ],
)
def test_what_is_no_policy_is_refused(typed, text, message):
    with pytest.raises(MclogError, match=f"policy.csv.*{message}"):
        typed(text)


def test_an_action_that_the_log_cannot_hold_keeps_its_probability(typed):
    policy = typed("state,action,prob|1,0,0.5|1,wait,0.25|1,quit,0.25|end,0,0.3", {"state": INT}, INT)
    assert rows(policy) == [(1, 0, 0.5), (1, None, 0.25), (1, None, 0.25)]


def test_a_policy_in_other_terms_than_the_log_is_refused(typed):
    with pytest.raises(MclogError, match=r"no value of action \(hit, stick\) can match.*Int64"):
        typed("state,action|A,hit|B,stick", action=INT)
    with pytest.raises(MclogError, match=r"no value of state \(A\) can match"):
        typed("state,action|A,hit", {"state": INT})


def test_lookup_keeps_the_order_of_many_pairs():
    frame = pl.DataFrame({"state": np.arange(100_000) // 2, "action": np.arange(100_000) % 2})
    frame = frame.with_columns(prob=0.25 + pl.col("action") / 2, keep_behavior=pl.col("state") % 7 == 0)
    policy = pickle.loads(pickle.dumps(load_policy(frame).typed(pl.Schema({"state": INT}), INT)))
    state, action = np.random.default_rng(0).integers(0, [[60_000], [3]], (2, 400_000))
    prob, keep = policy.lookup(pl.DataFrame({"state": state, "action": action}))
    np.testing.assert_array_equal(prob, np.where(state < 50_000, np.array([0.25, 0.75, 0])[action], np.nan))
    np.testing.assert_array_equal(keep, (state < 50_000) & (state % 7 == 0))


def test_respelling_changes_only_what_is_unambiguous():
    given = {"a": "Hit ", "B": "stick", "b": "HIT", "c": {"Hit": 0.5, "hit": 0.5}}
    logged = pl.DataFrame({"state": ["A", "b", "b", "b"], "action": ["hit", "double", "split", "hit"]})
    respelled = rows(load_policy(given).typed(STATE, TEXT).spelled_like(logged))
    assert respelled == [
        ("A", "hit", 1),
        ("B", "stick", 1),
        ("b", "hit", 1),
        ("c", "Hit", 0.5),
        ("c", "hit", 0.5),
    ]


def test_respelling_sees_through_unicode_forms_and_a_full_stop():
    policy = load_policy({"cafe\u0301": "ｈｉｔ", "b": "stick."}).typed(STATE, TEXT)
    logged = pl.DataFrame({"state": ["café", "b"], "action": ["hit", "stick"]})
    assert rows(policy.spelled_like(logged)) == [("café", "hit", 1), ("b", "stick", 1)]


@pytest.mark.parametrize("slip", ["Hit", "hit.", "ｈｉｔ", ""])
def test_a_logged_lookalike_of_an_action_gets_no_probability_unasked(slip):
    logged = pl.DataFrame({"state": "a", "action": ["hit", slip]})
    with pytest.raises(MclogError, match=f"never names the action '{slip}'"):
        load_policy({"a": "hit"}).typed(STATE, TEXT).spelled_like(logged)
    both = load_policy({"a": {"hit": 0.5, slip: 0.5}}).typed(STATE, TEXT)
    assert rows(both.spelled_like(logged)) == [("a", "hit", 0.5), ("a", slip, 0.5)]


def test_a_field_of_the_state_is_never_taken_for_the_probability():
    policy = load_policy(pl.DataFrame({"state": [{"prob": 0.5, "x": 1}], "action": ["go"]}))
    assert rows(policy.typed(pl.Schema({"state_prob": pl.Float64, "x": INT}), TEXT)) == [(0.5, 1, "go", 1)]


CELLS = st.sampled_from(
    ["", "0", "1", "0.5", "50%", "1/0", "-1", "1e999", "x", "true", "[1, 2]", "{}", "1,5", "007"]
)
HEADERS = st.sampled_from(
    ["state", "action", "prob", "p", "0", "1", "total", "keep_behavior", "bins", "*", "^a$"]
)
TYPES = st.sampled_from(
    [TEXT, INT, pl.Boolean(), pl.Float32(), pl.Date(), pl.List(INT), pl.Struct({"x": INT})]
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.dictionaries(HEADERS, st.lists(CELLS, min_size=2, max_size=2), max_size=3), TYPES, TYPES, st.data())
def test_any_table_gives_a_policy_or_a_message(columns, state, action, data):
    columns = {"state": data.draw(st.lists(CELLS, min_size=2, max_size=2))} | columns
    try:
        policy = load_policy(pl.DataFrame(columns)).typed(pl.Schema({"state": state}), action)
    except MclogError as error:
        assert str(error).startswith("the policy: ")
    else:
        assert policy.frame.group_by("state").agg(pl.sum("prob"))["prob"].to_numpy() == pytest.approx(1)


def test_a_pandas_series_is_a_dict():
    series = pl.DataFrame({"s": ["A", "B"], "a": ["go", "stop"]}).to_pandas().set_index("s")["a"]
    assert load_policy(series).table.rows() == [("A", "go"), ("B", "stop")]
    with pytest.raises(MclogError, match="has A more than once"):
        load_policy(series.rename({"B": "A"}))


def test_labels_that_look_alike_are_one_label(typed):
    policy = typed("state,action,prob|cafe\u0301,go  on,0.5|café\u200b,hold\u00a0on,0.5")
    assert rows(policy) == [("café", "go on", 0.5), ("café", "hold on", 0.5)]
    assert policy.lookup(pl.DataFrame({"state": ["café "], "action": ["go on\u200b"]}))[0].tolist() == [0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("action,prob|a,0.25|b,0.75|Total,1", r"row 3 \(Total, 1\) sums up"),
        ("state,go,stop|A,1,0|B,0.5,0.5|Average,0.75,0.25", "row 3 .* sums up"),
        ("state,action,prob|A,4.56789E+11,1", "has been rounded"),
    ],
)
def test_what_a_spreadsheet_did_to_a_policy_is_named(typed, text, message):
    with pytest.raises(MclogError, match=message):
        typed(text)
