"""`pimm list`: show what a config can name, or explain one name with its arguments.

Examples:
  pimm list hooks schedulers
  pimm list CheckpointSaver clip_grad
"""

import argparse
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pimm
from pimm.config.runtime import KEYS, NESTED_KEYS
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.logger import printable, show

_WIDTH = 116


class Kind(NamedTuple):
    """The name of a registry in `pimm`, and the arguments that pimm itself passes to its classes."""

    registry: str
    supplied: Sequence[str] = ()

    def members(self) -> dict[str, Callable[..., Any]]:
        return dict(sorted(getattr(pimm, self.registry).module_dict.items()))


KINDS = {
    "hooks": Kind("HOOKS"),
    "models": Kind("MODELS"),
    "losses": Kind("LOSSES"),
    "datasets": Kind("DATASETS"),
    "transforms": Kind("TRANSFORMS"),
    "collates": Kind("COLLATES"),
    "augments": Kind("REPLAY_AUGMENTS", ("data_batch", "generator")),
    "optimizers": Kind("OPTIMIZERS", ("params",)),
    "schedulers": Kind("SCHEDULERS", ("optimizer", "total_steps")),
    "trainers": Kind("TRAINERS", ("cfg",)),
    "testers": Kind("TESTERS", ("cfg", "model", "test_loader")),
}
_LISTS = (*KINDS, "keys", "configs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = f"a class or a runtime key to explain, or what to list: {', '.join(_LISTS)}; by default all"
    parser.add_argument("names", nargs="*", metavar="NAME", help=what)
    parser.add_argument("--config-file", metavar="FILE", help="include what this config's custom_imports register")


def run(args: argparse.Namespace) -> int:
    if args.config_file is not None:
        from pimm.config import load_config

        load_config(args.config_file)
    texts = [_listing(name) if name in _LISTS else explain(name) for name in args.names or _LISTS]
    for text in texts:
        show(printable(text + "\n"))
    return 0


def entries(kind: str) -> Iterator[tuple[str, str]]:
    """A heading and one line for each entry of one of the lists."""
    if kind == "configs":
        yield from _configs()
    elif kind == "keys":
        for name, key in (KEYS | NESTED_KEYS).items():
            yield f"{name}={key.default!r}", key.meaning
    else:
        for name, target in KINDS[kind].members().items():
            yield _signature(name, target, KINDS[kind]), _first_line(target.__doc__)


def explain(name: str) -> str:
    """All that is documented of a runtime key, or of a registered class."""
    if key := (KEYS | NESTED_KEYS).get(name):
        return f"{name}={key.default!r}\n  {key.meaning}\n  It takes {key.kind.text}."
    known = [*_LISTS, *KEYS, *NESTED_KEYS]
    for kind in KINDS.values():
        members = kind.members()
        if name in members:
            heading = _wrapped(_signature(name, members[name], kind), "")
            return "\n".join([*heading, "", textwrap.indent(documentation(members[name]), "  ")])
        known += members
    raise ConfigError(f"Nothing is named {name!r}.{suggest(name, known)} The lists: {', '.join(_LISTS)}.")


def documentation(target: Callable[..., Any]) -> str:
    """The docstring of a class, and those of its bases in pimm that explain arguments which it takes too."""
    from pimm.utils.arguments import is_builtin, parameters

    text = inspect.getdoc(target) or "It has no docstring."
    bases = target.__mro__[1:] if isinstance(target, type) else ()
    for base in filter(is_builtin, bases):
        inherited = inspect.cleandoc(base.__doc__ or "")
        unexplained = [argument for argument in parameters(target)[0] if not mentions(text, argument)]
        if any(mentions(inherited, argument) for argument in unexplained):
            text += f"\n\nFrom {base.__name__}: {inherited}"
    return text


def mentions(docstring: str, argument: str) -> bool:
    """Whether an argument stands in backquotes, or before the colon of a line that explains it."""
    if f"`{argument}`" in docstring or f"`{argument}=" in docstring:
        return True
    heads = (line.partition(":")[0].strip() for line in docstring.splitlines() if ":" in line)
    return any(argument in head.split(", ") for head in heads)


def _listing(kind: str) -> str:
    lines = [f"{kind}:"]
    for heading, summary in entries(kind):
        lines += _wrapped(heading, "  ")
        if summary:
            lines.append(f"      {summary}")
    return "\n".join(lines)


def _wrapped(heading: str, indent: str) -> list[str]:
    return textwrap.wrap(heading, _WIDTH, initial_indent=indent, subsequent_indent=indent + " " * 8)


def _signature(name: str, target: Callable[..., Any], kind: Kind) -> str:
    from pimm.utils.arguments import parameters

    known, takes_more = parameters(target)
    arguments = [
        argument if parameter.default is parameter.empty else f"{argument}={parameter.default!r}"
        for argument, parameter in known.items()
        if argument not in kind.supplied
    ]
    if takes_more:
        arguments.append("...")
    return f"{name}({', '.join(arguments)})"


def _configs() -> Iterator[tuple[str, str]]:
    import ast

    from pimm.config.imports import shipped_names, shipped_root

    for name in shipped_names():
        source = (shipped_root() / f"{name}.py").read_bytes()
        yield name, _first_line(ast.get_docstring(ast.parse(source)))


def _first_line(docstring: str | None) -> str:
    return inspect.cleandoc(docstring or "").partition("\n")[0]
