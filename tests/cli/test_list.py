"""`pimm list NAME` is where arguments are documented."""

import pytest

from pimm.cli import main
from pimm.cli.list_ import KINDS, documentation, mentions
from pimm.utils.arguments import is_builtin, parameters


def test_a_class_and_a_key_are_explained(capsys):
    assert main(["list", "CheckpointSaver", "on_nonfinite"]) == 0
    output = capsys.readouterr().out
    assert "CheckpointSaver(save_freq=None," in output
    assert "keep_last: How many of the newest saves stay." in output
    assert "It takes 'error' or 'skip'." in output


def test_an_unknown_name_gets_a_suggestion(capsys):
    assert main(["list", "CheckpointSavr"]) == 2
    assert "Did you mean 'CheckpointSaver'?" in capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_every_argument_of_pimm_s_classes_is_explained(kind):
    unexplained = {}
    for name, target in KINDS[kind].members().items():
        arguments = parameters(target)[0].keys() - set(KINDS[kind].supplied) if is_builtin(target) else ()
        if missing := [argument for argument in arguments if not mentions(documentation(target), argument)]:
            unexplained[name] = sorted(missing)
    assert unexplained == {}
