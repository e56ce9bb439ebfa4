"""From a function's declared keywords to its signature, its docstring, and the first checks of a call."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar, get_args

from mclog.options import Option, Reading, check_choice, declared

P = ParamSpec("P")
R = TypeVar("R")


def public(function: Callable[P, R]) -> Callable[P, R]:
    """For `f(log: Logs, **options: Unpack[Keywords])`. It gets all but the reading options, given or not."""
    *leading, rest = (signature := inspect.signature(function)).parameters.values()
    arguments = {parameter.name: Option.of(parameter.name, parameter.annotation) for parameter in leading}
    options = declared(get_args(rest.annotation)[0])
    own = [option for option in options.values() if option.name not in Reading.__annotations__]
    reading = [option for option in options.values() if option not in own]
    defaults: dict[str, Any] = {option.name: option.help.default for option in own}

    @wraps(function)
    def call(*given: Any, **keywords: Any) -> R:
        for name, value in keywords.items():
            if name in options:
                keywords[name] = _chosen(options[name], value)
            elif name not in arguments:
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        return function(*given, **defaults | keywords)

    parameters = [parameter.replace(annotation=arguments[parameter.name].kind) for parameter in leading]
    parameters += [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=about.default, annotation=kind)
        for name, kind, about in own
    ]
    described = "".join(map(_entry, [*arguments.values(), *own]))
    if reading:
        parameters.append(inspect.Parameter("reading", rest.VAR_KEYWORD, annotation="Unpack[Reading]"))
        described += "**reading\n    How to read the log: see Other Parameters.\n"
        described += "\nOther Parameters\n----------------\n" + "".join(map(_entry, reading))
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    text = inspect.getdoc(function) or ""
    call.__doc__ = text.replace("Returns\n-", f"Parameters\n----------\n{described}\nReturns\n-")
    return call


def only(options: Mapping[str, object], group: type) -> Any:
    """The options that belong to a group of keywords."""
    return {name: value for name, value in options.items() if name in group.__annotations__}


def _chosen(option: Option, value: object) -> object:
    """Refuse a word that is not among the option's choices. As in a keyword, `_` stands for `-`."""
    if not option.choices or (value is None and option.help.default is None):
        return value
    word = value.replace("_", "-") if isinstance(value, str) else value
    check_choice(option.name, word if word in option.choices else value, option.choices)
    return word


def _entry(option: Option) -> str:
    name, kind, about = option
    default = "" if about.default is None else f", default {about.default!r}"
    text = textwrap.indent(textwrap.fill(f"{about.text} {about.python}", 96), "    ")
    written = kind if isinstance(kind, str) else inspect.formatannotation(kind)
    return f"{name} : {written.replace('collections.abc.', '')}{default}\n{text}\n"
