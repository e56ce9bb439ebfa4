"""The `mclog` command."""

import atexit
import errno
import gc
import os
import signal
import sys

import click

from mclog import __version__
from mclog.cli.commands import check, compare, convert, estimate, improve, report, simulate, solve
from mclog.wording import shown


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="mclog")
def main() -> None:
    """Off-policy evaluation and Monte Carlo estimates from episode logs.

    \b
    Example:
      mclog simulate blackjack --episodes 100000 -o log.parquet
      mclog estimate log.parquet
    """


for command in (estimate, compare, improve, check, report, convert, simulate, solve):
    main.add_command(command)


def run() -> None:
    """`main` as a process of its own. The library leaves the settings of its host's process as they are."""
    # On a log of millions of rows, collecting garbage among the libraries' objects costs a fifth of the time.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow's own heap adds a tenth to the peak of memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # As after Ctrl-C, temporary files are removed. Under nohup, SIGHUP stays ignored.
    for stop in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    limit = _memory_limit()  # now, since at the limit no module can be loaded
    try:
        main(prog_name="mclog")
    except SystemExit:
        raise
    except BaseException as error:  # polars' panics are no Exception
        if (cause := _shortage(error, limit)) is None:
            raise
        sys.stdout = None  # or Python would try once more to write what is left
        sys.exit(f"Error: {cause}")


def _shortage(error: BaseException, limit: int | None) -> str | None:
    """What the machine has run out of, if that is why the command failed."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"cannot write the output: {error.strerror}. Free some space, or send it elsewhere."
    # At a limit, loading a library or starting a thread fails, each with an error of its own.
    if isinstance(error, MemoryError) or limit:
        within = (
            f"probably ran out within the limit of {limit / 1e6:,.0f} MB (ulimit)" if limit else "ran out"
        )
        return f"memory {within}: {shown(repr(error), 100)}. Allow mclog more, or use --no-tables."
    return None


def _memory_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)
