import polars as pl
import pytest

from mclog.io.labels import canonical, loose


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_labels_that_look_alike_are_one(dtype):
    alike = ["café au lait", "cafe\u0301 au lait", "café  au\u00a0lait ", "\ufeffcafé au\u200d la\u200bit"]
    read = canonical(pl.Series("s", [*alike, None], dtype))
    assert (read.name, read.dtype, read.to_list()) == ("s", dtype, ["café au lait"] * 4 + [None])


def test_labels_that_a_reader_can_tell_apart_stay_as_they_are():
    boards = ["XO  X O X", "XO X  O X", " XOXOXOXO", "#  @\n# $ ", "a   b", " ", ""]
    labels = pl.Series([*boards, "x²", "x2", "Hit", "hit.", "👩\u200d🚀", "می\u200cروم"])
    assert canonical(labels) is labels


def test_only_the_categories_in_use_count():
    labels = pl.Series(["a  b", "c", "c"], dtype=pl.Enum(["c", "a  b"]))
    assert canonical(labels).to_list() == ["a b", "c", "c"]
    assert canonical(rest := labels[1:]) is rest


def test_loose_labels_ignore_case_and_a_full_stop():
    assert loose(pl.Series(["Hit.", " HIT", "h\u200bit"])).to_list() == ["hit"] * 3
    assert loose(pl.Series(["✔", "✔\ufe0f"])).n_unique() == 1


def test_text_inside_lists_and_structs_is_one_label_too():
    cells = [{"n": 1, "words": ["a b", "c"], "s": "é"}, {"n": 1, "words": ["a\u00a0b", "c "], "s": "e\u0301"}]
    read = canonical(pl.Series("state", [*cells, None]))
    assert (read.name, read.to_list()) == ("state", [cells[0], cells[0], None])
    assert canonical(read) is read
