"""Ranks never drift apart in silence."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pimm import HookBase
from pimm.engines.run import folder as run_dir
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from tests.support import Net, Points, assert_resumes_everywhere, assert_same, hooks, rows, run_ranks, train, weights

FSDP2 = dict(parallel=dict(strategy="fsdp2"))
STRATEGIES = pytest.mark.parametrize("strategy", [{}, FSDP2], ids=["ddp", "fsdp2"])


def trained(path, *configs):
    return [weights(train(path / str(number), **changes)) for number, changes in enumerate(configs)]


def assert_equal_one_rank(path, *configs, tolerance=1e-5):
    for many, one in zip(run_ranks(2, trained, path / "many", *configs)[1], trained(path, *configs), strict=True):
        assert_same(many, one, tolerance)


def frozen():
    model = Net()
    model.blocks[0].requires_grad_(False)
    return model


class Toggle(HookBase):
    def before_step(self):
        step, (first, second) = self.trainer.global_step, self.trainer.module.blocks
        first.requires_grad_(step in (1, 2, 4, 5))
        second[1].bias.requires_grad_(step != 2)


TOGGLED = dict(model=dict(type=frozen), hooks=hooks(dict(type=Toggle), dict(type="ModelEMA")), batch_size=2)
TOGGLED |= dict(gradient_accumulation_steps=2, optimizer=dict(type="AdamW", lr=0.01))


def resumed(path, changes):
    return weights(assert_resumes_everywhere(path, steps=[1, 3], **changes))


@STRATEGIES
def test_freezing_and_thawing_at_any_step(tmp_path, strategy):
    assert_same(run_ranks(2, resumed, tmp_path, TOGGLED | strategy)[1], train(tmp_path / "one", **TOGGLED), 1e-5)


class ThawsItself(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)

    def forward(self, batch):
        self.blocks[0].requires_grad_(True)
        return super().forward(batch)


def compiled():
    return torch.compile(Net(), backend="eager")


def already_ddp():
    return DistributedDataParallel(frozen()) if comm.get_world_size() > 1 else frozen()


def test_a_model_is_distributed_however_it_arrives(tmp_path):
    assert_equal_one_rank(
        tmp_path,
        dict(model=dict(type=compiled)),
        dict(model=dict(type=compiled)) | FSDP2,
        TOGGLED | dict(model=dict(type=already_ddp)),
        dict(model=dict(type=ThawsItself)),
    )


class Heads(nn.Module):
    """A head is called only for the samples of its task. With `blocks`, FSDP2 gathers each head on its own."""

    def __init__(self, blocks=False):
        super().__init__()
        self.trunk = nn.Linear(4, 4)
        self.heads = nn.ModuleList(nn.Sequential(nn.Linear(4, 3)) if blocks else nn.Linear(4, 3) for _ in range(3))

    def forward(self, batch):
        features, total = self.trunk(batch["x"]), 0
        for task, head in enumerate(self.heads):
            if (of_task := batch["category"] == task).any():
                total = total + (head(features[of_task]) - batch["y"][of_task]).square().sum()
        return {"loss": total / len(features)}


UNUSED = dict(model=dict(type=Heads), batch_size=2, optimizer=dict(type="SGD", lr=0.05, momentum=0.9, weight_decay=0.1))


def test_layers_that_only_some_ranks_call_give_one_rank_s_weights(tmp_path):
    accumulated = UNUSED | dict(gradient_accumulation_steps=2)
    finds = dict(find_unused_parameters=True)
    assert_equal_one_rank(tmp_path, UNUSED | finds, accumulated | finds, UNUSED | FSDP2, accumulated | FSDP2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(gradient_accumulation_steps=2), r"heads\.\d\.weight.*find_unused_parameters=True"),
        (FSDP2 | dict(model=dict(type=Heads, blocks=True)), r"block heads\.\d is not called.*parallel\.wrap"),
    ],
)
def test_or_an_error_that_names_the_layer_and_the_remedy(tmp_path, changes, words):
    with pytest.raises(AssertionError, match=words):
        run_ranks(2, trained, tmp_path, UNUSED | changes)


class Nudge(HookBase):
    def after_step(self):
        bias = self.trainer.module.blocks[1][1].bias.detach()
        if self.trainer.global_step == 6 and comm.get_rank():
            bias[0] = torch.nextafter(bias[0], bias[0] + 1)


def nudged(path):
    with pytest.raises(RuntimeError, match="different values of blocks.1.1.bias"):
        train(path, hooks=hooks(dict(type=Nudge)))


def test_one_differing_bit_stops_the_save(tmp_path):
    run_ranks(2, nudged, tmp_path)
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == ["model_last.pth", "step_3.pth"]


class Mixed(Net):
    def __init__(self):
        super().__init__(norm=True)
        self.blocks[1].insert(0, nn.LayerNorm(6))
        self.norm, self.gathered = nn.LayerNorm(4), set()
        self.blocks[0].requires_grad_(False)

    def forward(self, batch):
        self.gathered.add(self.norm.weight.dtype)
        return super().forward(batch | {"x": self.norm(batch["x"])})


class ThawAll(HookBase):
    def after_epoch(self):
        self.trainer.module.requires_grad_(True)


def in_bfloat16(path):
    data = dict(train=dict(type=Points, size=24), val=dict(type=Points, size=4))
    changes = dict(model=dict(type=Mixed), data=data, batch_size=8, enable_amp=True, amp_dtype="bfloat16")
    changes |= dict(hooks=hooks(dict(type="ClsEvaluator"), dict(type=ThawAll)), optimizer=dict(type="SGD", lr=0.02))
    sharded, replicated = train(path / "fsdp2", **changes, **FSDP2), train(path / "ddp", **changes)
    return sharded.module.gathered, weights(sharded), weights(replicated)


def test_fsdp2_gathers_in_the_dtype_of_autocast_and_keeps_float32_weights(tmp_path):
    gathered, sharded, replicated = run_ranks(2, in_bfloat16, tmp_path)[0]
    assert gathered == {torch.bfloat16}
    assert_same(sharded, replicated, tolerance=0.02)
    assert rows(tmp_path / "fsdp2")[-1]["val/loss"] == pytest.approx(rows(tmp_path / "ddp")[-1]["val/loss"], rel=0.03)


def apart(path):
    run_dir._SHARING_SECONDS = 0.2
    (rank_folder := path / str(comm.get_rank())).mkdir()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match="not the same folder on rank 1"):
        patch.chdir(rank_folder)
        train("run")
    return list(rank_folder.iterdir())


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    assert run_ranks(2, apart, tmp_path) == [[], []]
