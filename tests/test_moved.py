from importlib import import_module

import pytest

from pimm._moved import MOVED


def test_a_former_path_gives_the_very_objects_of_the_new_one():
    for old, homes in ((old, homes) for old, homes in MOVED.items() if homes):
        former, home = import_module(old), import_module(homes[-1])
        assert former.__spec__.origin is None, f"{old} still exists"
        assert all(getattr(former, name) is value for name, value in vars(home).items() if not name.startswith("__"))


def test_a_path_that_never_existed_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        import_module("pimm.datasets.nothing")


def test_a_name_that_left_a_module_is_still_found_there():
    from pimm.datasets.multimodal import chat, text

    assert text.ChatFormat is chat.ChatFormat and not hasattr(text, "nothing")
