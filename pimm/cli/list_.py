"""`pimm list`: show what a config can name, with its arguments.

Example:
  pimm list hooks schedulers
"""

import argparse
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import pimm
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.logger import printable, show

# Each kind's registry, and the arguments that pimm passes itself.
_KINDS = {
    "hooks": ("HOOKS", ()),
    "models": ("MODELS", ()),
    "losses": ("LOSSES", ()),
    "datasets": ("DATASETS", ()),
    "transforms": ("TRANSFORMS", ()),
    "collates": ("COLLATES", ()),
    "augments": ("REPLAY_AUGMENTS", ("data_batch", "generator")),
    "optimizers": ("OPTIMIZERS", ("params",)),
    "schedulers": ("SCHEDULERS", ("optimizer", "total_steps")),
    "trainers": ("TRAINERS", ("cfg",)),
    "testers": ("TESTERS", ("cfg", "model", "test_loader")),
}
_ALL = (*_KINDS, "configs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"{', '.join(_ALL)}; by default all")
    parser.add_argument("--config-file", metavar="FILE", help="include what this config's custom_imports register")


def run(args: argparse.Namespace) -> int:
    for kind in set(args.kinds) - set(_ALL):
        raise ConfigError(f"There is no kind {kind!r}.{suggest(kind, _ALL)} The kinds: {', '.join(_ALL)}.")
    if args.config_file is not None:
        from pimm.config import load_config

        load_config(args.config_file)
    for kind in args.kinds or _ALL:
        lines = [f"{kind}:"]
        for head, summary in _configs() if kind == "configs" else entries(kind):
            lines += textwrap.wrap(head, 116, initial_indent="  ", subsequent_indent="          ")
            lines += [f"      {summary}"] if summary else []
        show(printable("\n".join([*lines, ""])))
    return 0


def entries(kind: str) -> Iterator[tuple[str, str]]:
    """(`Name(arguments)`, one line) for each entry of a kind's registry."""
    from pimm.utils.arguments import parameters

    registry, supplied = _KINDS[kind]
    for name, target in sorted(getattr(pimm, registry).module_dict.items()):
        known, is_open = parameters(target)
        shown = [
            key if p.default is p.empty else f"{key}={p.default!r}" for key, p in known.items() if key not in supplied
        ]
        yield f"{name}({', '.join([*shown, *['...'] * is_open])})", _summary(target.__doc__)


def _configs() -> Iterator[tuple[str, str]]:
    import ast

    from pimm.config.imports import shipped_names, shipped_root

    for name in shipped_names():
        yield name, _summary(ast.get_docstring(ast.parse((shipped_root() / f"{name}.py").read_bytes())))


def _summary(docstring: Any) -> str:
    return inspect.cleandoc(docstring or "").partition("\n")[0]
