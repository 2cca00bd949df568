"""Checks a config's arguments against the signature of the class or function that will receive them."""

import inspect
import numbers
import os
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pimm.utils.discovery import task_packages
from pimm.utils.errors import suggest

_SCALARS: dict[Any, tuple[Any, str]] = {
    int: (numbers.Integral, "an integer"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
    str: ((str, os.PathLike), "a string"),
    type(None): (type(None), "None"),
}


def is_builtin(target: Any) -> bool:
    """Whether pimm or an installed task defines `target`."""
    module = getattr(target, "__module__", None) or ""
    return any(f"{module}.".startswith(f"{package}.") for package in ("pimm", *task_packages()))


def parameters(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The keyword parameters of `target`, and whether it may accept others too.

    One of pimm's classes that takes `**kwargs` passes them to its base, so the base's parameters count as its own.
    """
    try:
        declared = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return {}, True
    named = {p.name: p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in declared):
        return named, False
    definers = [cls for cls in getattr(target, "__mro__", ()) if "__init__" in vars(cls)]
    if len(definers) > 1 and is_builtin(definers[0]) and is_builtin(definers[1]):
        inherited, is_open = parameters(definers[1])
        optional = {name: p.replace(default=None) if p.default is p.empty else p for name, p in inherited.items()}
        return named | {name: p for name, p in optional.items() if name not in named}, is_open
    return named, True


def expected_type(annotation: Any, value: Any) -> str | None:
    """What `value` should have been, if it does not fit an annotation made of plain scalar types."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    if not all(isinstance(option, type) and option in _SCALARS for option in options):
        return None
    for option in options:
        if isinstance(value, _SCALARS[option][0]) and (option is bool or not isinstance(value, bool)):
            return None
    return " or ".join(_SCALARS[option][1] for option in options)


def _is_torch_s_number(target: Any, parameter: inspect.Parameter) -> bool:
    return getattr(target, "__module__", "").startswith("torch.optim") and type(parameter.default) in (int, float)


def argument_problems(
    target: Callable[..., Any], given: Mapping[str, Any], supplied: Collection[str] = ()
) -> list[str]:
    """One sentence for each argument that is unknown, missing or of the wrong type.

    `supplied` names the arguments that the caller adds itself. Types are checked for pimm's own targets only.
    """
    known, takes_more = parameters(target)
    offered = [name for name in known if name not in supplied]
    problems = []
    for name, value in given.items():
        if name in known:
            if wanted := _wanted_type(target, known[name], value):
                problems.append(f"{name}={value!r} must be {wanted}.")
        elif not takes_more:
            hint = suggest(str(name), offered) or f" It takes: {', '.join(offered) or 'no arguments'}."
            problems.append(f"unknown argument {name!r}.{hint}")
    if problems:
        return problems
    required = [name for name in offered if known[name].default is inspect.Parameter.empty]
    return [f"missing argument {name!r}." for name in required if name not in given]


def _wanted_type(target: Callable[..., Any], parameter: inspect.Parameter, value: object) -> str | None:
    if isinstance(value, str) and _is_torch_s_number(target, parameter):
        return "a number"
    return expected_type(parameter.annotation, value) if is_builtin(target) else None
