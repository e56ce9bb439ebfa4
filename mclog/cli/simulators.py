from mclog.cli.commands import simulate as simulate
from mclog.cli.commands import solve as solve
