"""numba's cache never serves code that another source or other types gave."""

import runpy

from numba.core.caching import IndexDataCacheFile

from mclog.jit import compile_kernel


def test_a_half_written_cache_does_not_bring_back_an_earlier_release(tmp_path, monkeypatch):
    source = tmp_path / "release.py"

    def call():
        kernel = compile_kernel(runpy.run_path(str(source), run_name="runpy")["scaled"])
        return kernel(1), sum(kernel.stats.cache_hits.values())

    def full_disk(*_):
        raise OSError("No space left on device")

    source.write_text("def scaled(x):\n    return 2 * x\n")
    assert [call(), call()] == [(2, 0), (2, 1)]
    source.write_text("def scaled(x):\n    return 30 * x\n")
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", full_disk)
        assert call() == (30, 0)
    assert [call(), call()] == [(30, 0), (30, 1)]
