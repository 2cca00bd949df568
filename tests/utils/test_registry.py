import mmengine
import pytest
from torch import nn

import pimm
from pimm.utils.errors import ConfigError
from pimm.utils.registry import Registry


class Box:
    def __init__(self, content=None, size=1):
        self.content, self.size = content, size


def test_a_type_is_a_name_a_class_or_a_path():
    registry = Registry("things")
    registry.register_module("Box-v1m1", module=Box)
    box = registry.build(dict(type="Box-v1m1", content=dict(type="Unbuilt")), default_args=dict(size=2))
    assert (box.content, box.size) == ({"type": "Unbuilt"}, 2) and "Box-v1m1" in registry
    assert [type(registry.build(dict(type=kind))) for kind in (nn.ReLU, "torch.nn.ReLU")] == [nn.ReLU] * 2
    with pytest.raises(KeyError, match="force=True"):
        registry.register_module("Box-v1m1")(nn.ReLU)
    assert registry.register_module("Box-v1m1", force=True)(nn.ReLU) is registry.get("Box-v1m1")


def test_an_error_in_a_nested_entry_names_its_place():
    registry = Registry("things")
    registry.register_module(module=Box)
    outer = dict(type=lambda parts: [registry.build(part) for part in parts], parts=[dict(type="Box", sise=1)])
    with pytest.raises(ConfigError, match=r"^model.parts\[0\] \(Box\): unknown argument 'sise'. Did you mean 'size'"):
        registry.build(outer, where="model")


@pytest.mark.parametrize(("prefer", "winner"), [("ours", Box), ("theirs", nn.ReLU)])
def test_adopting_another_registry(prefer, winner):
    ours, theirs = Registry("things"), mmengine.Registry("theirs", scope="theirs")
    ours.register_module("Both", module=Box)
    theirs.register_module("Both", module=nn.ReLU)
    with pytest.raises(ConfigError, match="Both things registries define Both"):
        ours.adopt(theirs)
    ours.adopt(theirs, prefer=prefer)
    theirs.register_module(module=nn.Tanh)
    assert [type(ours.build(dict(type=name))) for name in ("Both", "Tanh")] == [winner, nn.Tanh]


def test_the_public_names_import():
    from pimm.engines.hooks import IterationTimer
    from pimm.engines.train import DefaultTrainer, Trainer, TrainerBase

    assert all(getattr(pimm, name) is not None for name in pimm.__all__)
    assert pimm.HOOKS.get("IterationTimer") is IterationTimer
    assert DefaultTrainer is Trainer and issubclass(Trainer, TrainerBase)
