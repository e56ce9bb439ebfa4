"""Flat arrays in .npz and HDF5, as D4RL keeps them."""

import h5py
import numpy as np
import pytest
from whole_tables import read_table

import mclog
from mclog.errors import MclogError
from mclog.io import arrays

ARRAYS = {
    "observations": np.asfortranarray(np.arange(10, dtype=">f4").reshape(5, 2)),
    "actions": np.array([[0], [1], [1], [0], [1]]),
    "rewards": np.array([1, 2, 3, 4, 5], np.float32),
    "terminals": np.array([0, 1, 0, 0, 1], bool),
    "timeouts": np.array([0, 0, 1, 0, 0], bool),
    "infos/action_log_probs": np.log(np.full(5, 0.5)),
    "infos/note": np.array(["é".encode(), b"", b"c", b"d", b"e"]),
    "images": np.zeros((5, 40, 40), np.uint8),
    "metadata/policy/weight": np.zeros((7, 3)),
    "seed": np.array(3),
}


def saved(path, named):
    if path.suffix == ".npz":
        np.savez_compressed(path, **named)
    else:
        with h5py.File(path, "w") as file:
            file.update(named)
    return path


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
def test_arrays_are_columns_and_flags_end_episodes(tmp_path, monkeypatch, name):
    monkeypatch.setattr(arrays, "PART_ROWS", 2)
    path = saved(tmp_path / name, ARRAYS)
    table = read_table(path)
    assert set(ARRAYS) - set(table.columns) == {"images", "metadata/policy/weight", "seed"}
    assert table["observations", "actions", "infos/note"].rows()[::4] == [([0, 1], 0, "é"), ([8, 9], 1, "e")]
    result = mclog.estimate(path, target="uniform")
    assert (result.episodes, result.behavior.value, result.target.estimates["ordinary"]) == (3, 5, 5)


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
def test_an_array_of_another_length_is_refused(tmp_path, name):
    with pytest.raises(MclogError, match="timeouts has 4 entries, but other arrays have 5"):
        mclog.estimate(saved(tmp_path / name, ARRAYS | {"timeouts": np.zeros(4, bool)}))


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_no_pickle_is_loaded(tmp_path):
    path = saved(tmp_path / "log.npz", ARRAYS | {"observations": np.array([Tripwire()] * 5)})
    assert mclog.estimate(path, tables=False).behavior.value == 5
    with pytest.raises(MclogError, match="observations holds Python objects, saved as a pickle"):
        mclog.estimate(path)


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
def test_a_cut_file_is_refused(tmp_path, name):
    path = saved(tmp_path / name, ARRAYS)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(MclogError, match=f"{name} cannot be read"):
        read_table(path)
