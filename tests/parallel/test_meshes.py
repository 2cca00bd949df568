"""However the model is spread over the ranks, it trains as on one, and its checkpoint resumes on any other mesh."""

import pytest
import torch
from torch import nn

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.config import make_config
from pimm.engines.train import Trainer
from pimm.parallel import DataRanks, Parallel
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from tests.support import Points, assert_same, hooks, rows, run_ranks, train, train_until
from tests.tasks.language.language import LENGTHS, Tokens

MESHES = {
    "hsdp": dict(strategy="fsdp2", replicate=2),
    "tensor and fsdp": dict(strategy="fsdp2", tensor=2, init="meta"),
    "tensor and copies": dict(tensor=2),
    "fsdp": dict(strategy="fsdp2", init="meta"),
}
ADAM = dict(optimizer=dict(type="AdamW", lr=0.01, eps=1e-3), clip_grad=0.05, max_iter=4, batch_size_val=4)
OBSERVERS = hooks(dict(type="ModelEMA"), dict(type="AnswerEvaluator", is_ema=True))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    """No size is a multiple of four."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks, self.last = nn.Linear(4, 5), nn.ModuleList([Mlp(), Mlp()]), nn.Linear(5, 3)

    def forward(self, batch):
        x, count = self.first(batch["x"]), batch["mask"].sum()
        for block in self.blocks:
            x = block(x)
        return {"loss": ((self.last(x) - batch["y"]).square() * batch["mask"]).sum() / count, "loss_count": count}


PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
STACK = ADAM | dict(model=dict(type=Stack), data=dict(train=dict(type=Points), val=dict(type=Points)), hooks=OBSERVERS)


def language(model_type, **model):
    sizes = dict(hidden_size=64, intermediate_size=272, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    config = dict(model_type=model_type, vocab_size=300, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    tokens = dict(type=Tokens, lengths=LENGTHS * 2)
    return ADAM | dict(
        model=dict(type="HuggingFaceCausalLM", config=config | dict(pad_token_id=None), **model),
        data=dict(train=tokens, val=dict(tokens, lengths=LENGTHS[:5]), packing=dict(capacity=32)),
        hooks=OBSERVERS,
    )


def planned(mesh, run):
    return run | dict(parallel=mesh | (dict(plan=PLAN) if "tensor" in mesh and run["model"]["type"] is Stack else {}))


def assert_same_run(first, second, tolerance=2e-5):
    for ema in (False, True):
        assert_same(read_weights(first, ema), read_weights(second, ema), tolerance)
    torch.testing.assert_close(*(rows(path) for path in (first, second)), rtol=tolerance * 10, atol=tolerance)


def on_each_mesh(path, run):
    """Straight, resumed on the same mesh, and resumed on the next."""
    for name, other in zip(MESHES, [*MESHES][1:] + [*MESHES][:1], strict=True):
        planned_run = planned(MESHES[name], run)
        train(path / name / "straight", **planned_run)
        for end, then in (("same", planned_run), ("other", planned(MESHES[other], run))):
            train_until(2, path / name / end, **planned_run)
            train(path / name / end, **then, resume=True)
    train_until(2, path / "to one", **planned(MESHES["tensor and fsdp"], run))
    train(path / "from one", **planned(MESHES["tensor and fsdp"], run), resume=True)


def test_every_mesh_trains_as_one_rank_and_resumes_on_another(tmp_path):
    train(tmp_path / "one", **STACK)
    train_until(2, tmp_path / "from one", **STACK)
    run_ranks(4, on_each_mesh, tmp_path, STACK)
    train(tmp_path / "to one", **STACK, resume=True)
    for name in MESHES:
        assert_same_run(tmp_path / name / "same", tmp_path / name / "straight", 0)
    for run in [*(f"{name}/{end}" for name in MESHES for end in ("straight", "other")), "to one", "from one"]:
        assert_same_run(tmp_path / run, tmp_path / "one")


def trained(path, runs):
    for number, run in enumerate(runs):
        train(path / str(number), **run)


def test_models_of_transformers_bring_their_plan(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**language("llama")["model"]["config"])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "llama")
    lora = dict(r=2, target_modules="all-linear", init_lora_weights=False)
    pretrained = dict(type="HuggingFaceCausalLM", pretrained=str(tmp_path / "llama"), lora=lora)
    runs = [language("qwen3"), language("phi3"), language("llama") | dict(model=pretrained)]
    both = dict(parallel=MESHES["tensor and fsdp"], checkpoint_activations=True)
    many = [run | both for run in runs] + [runs[2] | dict(parallel=MESHES["hsdp"])]
    run_ranks(4, trained, tmp_path / "many", many)
    trained(tmp_path / "one", runs)
    for number, alike in enumerate([0, 1, 2, 2]):
        assert_same_run(tmp_path / "many" / str(number), tmp_path / "one" / str(alike))


class Stream:
    def __init__(self, by_data_rank):
        self.by_data_rank, self.ranks = by_data_rank, DataRanks.current()

    def bind_run(self, cfg, model):
        if self.by_data_rank:
            self.ranks = DataRanks.of(cfg)

    def __iter__(self):
        return (Points(16)[index] for index in range(self.ranks.rank, 16, self.ranks.size))


class Nudge(HookBase):
    def __init__(self, step):
        self.step = step

    def after_step(self):
        if self.trainer.global_step == self.step:
            self.trainer.module.first.bias.detach().to_local().add_(comm.get_rank())


class Overflow(HookBase):
    """In one rank's part of a split layer."""

    def before_train(self):
        def spoil(gradient):
            return gradient * (float("inf") if comm.get_rank() and self.trainer.global_step == 1 else 1)

        layer = self.trainer.module.blocks[0].down
        layer.register_forward_pre_hook(lambda module, _: module.weight.register_hook(spoil) and None)


def overflowing(path):
    run = STACK | dict(parallel=dict(tensor=2, plan=PLAN), enable_amp=True, hooks=hooks(dict(type=Overflow)))
    trainer = train(path, **run | dict(train=dict(type=LowScale)))
    return trainer.scaler.get_scale(), trainer.stepper.skipped_steps


class LowScale(Trainer):
    def build_scaler(self):
        return torch.amp.GradScaler("cpu", init_scale=8)


def test_an_overflow_on_one_rank_lowers_the_scale_on_all(tmp_path):
    assert run_ranks(2, overflowing, tmp_path) == [(4, 1)] * 2


def tied():
    model = Stack()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


def with_a_slope():
    model = Stack()
    model.blocks[0].down = nn.Sequential(nn.PReLU(), model.blocks[0].down)
    return model


def mistakes(path):
    run = STACK | dict(parallel=dict(tensor=2, plan=PLAN))
    with pytest.raises(ConfigError, match="another gradient for blocks.0.down.0.weight"):
        plan = {"0.up": "colwise", "0.down.1": "rowwise"}
        train(path / "partial", **run | dict(model=dict(type=with_a_slope), parallel=dict(tensor=2, plan=plan)))
    with pytest.raises(ConfigError, match="blocks.0.up shares a weight"):
        train(None, **run | dict(model=dict(type=tied)))
    for parallel, cause in [
        (dict(tensor=3), "parallel.tensor=3 needs a multiple of 3 ranks, and this job has 2"),
        (dict(tensor=2), "Stack brings no plan"),
        (dict(tensor=2, plan={"blocks.*.upp": "colwise"}), "no module 'blocks.*.upp'"),
        (dict(tensor=2, plan={"up": "moe"}), "the style 'moe'"),
        (dict(tensor=2, plan={"down": "colwise"}), "must divide the 5 outputs of blocks.0.down"),
        (dict(tensor=2, plan={"blocks.*": "colwise"}), "splits an nn.Linear"),
    ]:
        with pytest.raises(ConfigError) as caught:
            train(None, **run | dict(parallel=parallel))
        assert cause in str(caught.value), caught.value
    with pytest.raises(ConfigError, match="got different batches"):
        train(path / "wrong", **run | dict(data=dict(train=dict(type=Stream, by_data_rank=False)), hooks=hooks()))
    train(path / "right", **run | dict(data=dict(train=dict(type=Stream, by_data_rank=True)), hooks=hooks()))
    for step, kind, cause in [(1, ConfigError, "on one rank alone"), (2, RuntimeError, "values of first.bias")]:
        with pytest.raises(kind, match=cause):
            train(path / f"drift {step}", **run | dict(hooks=hooks(dict(type=Nudge, step=step))))


def test_mistakes_are_named(tmp_path):
    run_ranks(2, mistakes, tmp_path)
    train(tmp_path / "one", **STACK | dict(data=dict(train=dict(type=Stream, by_data_rank=True)), hooks=hooks()))
    assert_same(read_weights(tmp_path / "right"), read_weights(tmp_path / "one"), 2e-5)


def wait_for_an_absent_rank():
    parallel = Parallel(make_config(dict(parallel=MESHES["hsdp"], device="cpu", dist_timeout=4)))
    parallel.wrap(Stack())
    if comm.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 4000ms"):
            torch.distributed.all_reduce(torch.ones(1), group=parallel.mesh.get_group("shard"))
    comm.synchronize()


def test_dist_timeout_holds_in_a_part_of_the_mesh():
    run_ranks(4, wait_for_an_absent_rank)
