"""Several optimizers over disjoint parameters, from the config or in a subclass."""

import copy

import pytest
import torch
from torch import nn

from pimm.datasets.collate import collate_fn
from pimm.engines.train import Trainer, build_trainer
from pimm.utils.errors import ConfigError
from tests.support import Points, assert_resumes_everywhere, assert_same, config, run_ranks, train, weights

TWO = dict(
    optimizer=[dict(type="SGD", lr=0.1, momentum=0.9, keyword="blocks.0"), dict(type="AdamW", lr=0.01)],
    scheduler=dict(type="ExpLR", gamma=0.5),
    clip_grad=0.1,
)


def test_two_optimizers_do_what_a_hand_written_loop_does():
    trainer = build_trainer(config("run", batch_size=12, epoch=4, **TWO))
    model = copy.deepcopy(trainer.module)
    trainer.train()

    first = torch.optim.SGD(model.blocks[0].parameters(), 0.1, momentum=0.9)
    second = torch.optim.AdamW(model.blocks[1].parameters(), 0.01)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 ** (1 / 4)) for optimizer in (first, second)]
    for _ in range(4):
        model.zero_grad()
        model(collate_fn([Points()[index] for index in range(12)]))["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for part in (first, second, *schedules):
            part.step()
    assert_same(trainer, model.state_dict(), tolerance=1e-5)


def test_they_resume(tmp_path):
    assert_resumes_everywhere(tmp_path, steps=[2, 3], **TWO)


def sharded_and_resumed(folder):
    return weights(assert_resumes_everywhere(folder, steps=[4], parallel=dict(strategy="fsdp2"), **TWO))


def test_they_shard(tmp_path):
    assert_same(run_ranks(2, sharded_and_resumed, tmp_path)[0], train("one rank", **TWO), tolerance=1e-5)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_takes_the_matrices_and_adamw_the_rest(tmp_path):
    optimizer = [dict(type="Muon", lr=0.02, keyword="blocks"), dict(type="AdamW", lr=0.01)]
    trainer = assert_resumes_everywhere(tmp_path, steps=[2], optimizer=optimizer)
    dimensions = [{parameter.ndim for parameter in group["params"]} for group in trainer.optimizer.param_groups]
    assert dimensions == [{1}, {2}]
    with pytest.raises(ConfigError, match="nothing would update blocks.0.0.bias"):
        train("alone", optimizer=dict(type="Muon"))


class Adversarial(Trainer):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.critic = nn.Linear(3, 1)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 0.1)

    def run_step(self):
        outputs = self.comm_info["model_output_dict"] = self.model(self.comm_info["input_dict"])
        self.critic_optimizer.zero_grad()
        self.critic(outputs["cls_logits"].detach()).square().mean().backward()
        self.critic_optimizer.step()
        self.optimizer.zero_grad()
        (outputs["loss"] - self.critic(outputs["cls_logits"]).mean()).backward()
        self.optimizer.step()


def test_a_subclass_s_second_model_and_optimizer_are_saved_unasked(tmp_path):
    assert_resumes_everywhere(tmp_path, steps=[2, 3], train=dict(type=Adversarial))
