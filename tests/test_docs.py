"""The docs' tables are true, their links lead somewhere, and their code and commands run.

A Python block that starts with `# name.py` is written to that file, and any other is executed. `pimm` commands run in
this process, shipped examples cut short. A block after `<!-- not run -->` is only parsed.
"""

import ast
import os
import re
import shlex
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import pimm
from pimm.cli import commands, main, summary_of
from pimm.cli.list_ import entries
from pimm.config.runtime import KEYS, NESTED_KEYS, REQUIRED
from pimm.utils.arguments import is_builtin
from pimm.utils.discovery import import_tasks
from pimm.utils.registry import Registry
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


def table(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [line for line in section.splitlines() if line.startswith("| `")]


def hook_rows():
    """One row for each of pimm's hooks, under all of its names."""
    names_by_summary = defaultdict(list)
    for heading, summary in entries("hooks"):
        name = heading.partition("(")[0]
        if is_builtin(pimm.HOOKS.get(name)):
            names_by_summary[summary].append(f"`{name}`")
    return [f"| {', '.join(names)} | {summary} |" for summary, names in names_by_summary.items()]


def key_rows():
    rows = []
    for name, key in (KEYS | NESTED_KEYS).items():
        has_plain_default = name not in (*REQUIRED, "data.train", "hooks", "num_worker", "train", "test", "parallel")
        heading = f"{name}={key.default!r}" if has_plain_default else name
        rows.append(f"| `{heading}` | {key.meaning} |")
    return rows


def command_rows():
    return [f"| `{name}` | {summary_of(module)} |" for name, module in commands().items()]


TABLES = {
    "Built-in hooks": ("reference.md", hook_rows),
    "Runtime keys": ("reference.md", key_rows),
    "Commands": ("reference.md", command_rows),
}


@pytest.mark.parametrize("heading", TABLES)
def test_a_table_agrees_with_the_code(heading):
    page, rows = TABLES[heading]
    if os.environ.get("PIMM_WRITE_TABLES"):
        path = ROOT / "docs" / page
        before, title, after = path.read_text().partition(f"## {heading}\n")
        path.write_text(before + title + after.replace("\n".join(table(page, heading)), "\n".join(rows()), 1))
    assert table(page, heading) == rows(), "PIMM_WRITE_TABLES=1 pytest tests/test_docs.py -k table writes it anew."


@pytest.mark.parametrize("name", commands())
def test_the_help_of_each_command_has_examples_that_parse(name, capsys):
    assert main([name, "--help"]) == 0
    examples = re.findall(rf"^ +(pimm {name}\b.*)", capsys.readouterr().out, re.MULTILINE)
    assert examples
    for example in examples:
        run_command(shlex.split(example), only_parse=True)


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {target}#{anchor}"
    listed = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in listed] == []


def run_command(words, only_parse):
    if words[:1] == ["python"] and re.fullmatch(r"tools/\w+\.py", words[1]):
        words = ["pimm", Path(words[1]).stem, *words[2:]]
    if words[:1] == ["cd"] and not only_parse:
        os.chdir(words[1])
    elif words[:3] == ["python", "-m", "benchmarks"] or words[:1] == ["make"]:
        assert words[0] == "python" or f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif words[:1] == ["pimm"] and only_parse:
        assert main([*words[1:], "--help"]) == 0
    elif words[:1] == ["pimm"]:
        is_example = words[1] == "train" and not Path(words[3 if words[2] == "--config-file" else 2]).exists()
        assert main([*words[1:], *(["--options", "max_iter=2", "num_worker=0"] if is_example else [])]) == 0


def registries():
    """Those of the tasks too."""
    import_tasks()
    modules = [module for name, module in sys.modules.items() if name.startswith("pimm.")]
    return {value for module in modules for value in vars(module).values() if type(value) is Registry}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_and_commands(page, monkeypatch):
    for registry in registries():  # What a page registers ends with it.
        monkeypatch.setattr(registry, "_module_dict", dict(registry.module_dict))
    namespace, before = {"__name__": "docs"}, set(sys.modules)
    try:
        for skipped, language, text in BLOCK.findall(page.read_text()):
            if language == "bash":
                for line in text.replace("\\\n", " ").splitlines():
                    run_command(shlex.split(line, comments=True), skipped)
            elif language == "python" and skipped:
                ast.parse(text)
            elif language == "python" and (file := re.match(r"# (\S+\.py)\n", text)):
                Path(file[1]).write_text(text)
            elif language == "python":
                exec(compile(text, str(page), "exec"), namespace)
    finally:
        for name in set(sys.modules) - before:
            if (vars(sys.modules[name]).get("__file__") or "").startswith(os.getcwd()):
                del sys.modules[name]
