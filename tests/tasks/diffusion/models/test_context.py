"""`parallel.context`: ranks that split each sample's tokens, against one rank."""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from pimm.models.diffusion import DiffusersDenoiser
from pimm.parallel import Parallel
from pimm.utils.errors import ConfigError
from tests.support import assert_resumes_everywhere, config, hooks, rows, run_ranks, train, weights
from tests.tasks.diffusion import pipelines
from tests.tasks.diffusion.denoising import Pictures

#: Three heads and an odd number of tokens, so that neither divides by two.
NETWORKS = {
    "wan": (lambda: pipelines.wan(heads=3, layers=2), (3, 9, 16, 48)),
    "wan-replacement": (
        lambda: pipelines.wan(diffusers.WanImageToVideoPipeline, 3, expand_timesteps=True),
        (3, 9, 16, 48),
    ),
    "cosmos": (
        lambda: pipelines.cosmos(diffusers.Cosmos2VideoToWorldPipeline, 3, extra_pos_embed_type="learnable"),
        (3, 9, 16, 48),
    ),
    "flux": (lambda: pipelines.flux(heads=3), (3, 12, 20)),
}


class Clips(Pictures):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"prompt": [pipelines.PROMPT, "a dog"][index % 2]}


def loss_and_gradients(folder, shape, **changes):
    parallel = Parallel(config(None, **changes))
    model = parallel.wrap(DiffusersDenoiser(folder))
    torch.manual_seed(0)
    loss = model(torch.utils.data.default_collate([Clips(shape=shape)[index] for index in range(2)]))["loss"]
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in parallel.module.named_parameters()}


def every_network(**changes):
    return {name: loss_and_gradients(name, shape, **changes) for name, (_, shape) in NETWORKS.items()}


def settings(**parallel):
    clips = dict(type=Clips, shape=NETWORKS["wan"][1])
    watch = dict(type="ValLossComputation", every_n=2, n_viz_sample=1, guidance=[1], num_sampling_step=1)
    return dict(
        model=dict(type="DiffusersDenoiser", pretrained="wan", lora=dict(r=2), gradient_checkpointing=True),
        data=dict(train=dict(clips, size=4), val=dict(clips, size=3, seed=1)),
        hooks=hooks(dict(type="ModelEMA"), watch | dict(n_sigmas_for_x0_prediction=1)),
        epoch=1,
        batch_size=2,
        optimizer=dict(type="SGD", lr=1.0),
        parallel=parallel,
    )


def saved_bytes(**changes):
    """What a forward keeps for the backward, without the weights."""
    model = Parallel(config(None, **changes)).wrap(DiffusersDenoiser("wan", dict(r=2)))
    known = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    sizes = {}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in known:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    batch = {"latents": torch.zeros(1, 4, 5, 48, 48), "prompt": ["a dog"]}
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(batch)["loss"]
    loss.backward()
    return sum(sizes.values())


def refusals(folders):
    messages = []
    for model in (torch.nn.Linear(1, 1), *map(DiffusersDenoiser, folders)):
        with pytest.raises(ConfigError) as error:
            Parallel(config(None, parallel=dict(context=2))).wrap(model)
        messages.append(str(error.value))
    for parallel in (dict(context=3), dict(context=2, tensor=2)):
        with pytest.raises(ConfigError) as error:
            Parallel(config(None, parallel=parallel))
        messages.append(str(error.value))
    return messages


def on_two_ranks(folders):
    context = dict(parallel=dict(context=2))
    return dict(
        gradients=every_network(**context, checkpoint_activations=True, find_unused_parameters=True),
        ddp=dict(weights(assert_resumes_everywhere("ddp", [1], **settings(context=2)))),
        fsdp2=on_fsdp2("fsdp2"),
        saved_bytes=saved_bytes(**context),
        refusals=refusals(folders),
    )


def on_fsdp2(name):
    return dict(weights(train(name, **settings(context=2, strategy="fsdp2"))))


@pytest.fixture(scope="module")
def launch(tmp_path_factory, saved):
    """The folder, one rank's trained weights, and all that two ranks found. Starting ranks is slow, so it is shared."""
    folder = tmp_path_factory.mktemp("context")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PIMM_CACHE", str(folder / ".cache"))
        for name, (build, _) in NETWORKS.items():
            pipelines.save(build, name)
        unsplittable = [saved("sd"), pipelines.save(lambda: pipelines.wan(heads=1), "one-head")]
        return folder, dict(weights(train("one", **settings()))), run_ranks(2, on_two_ranks, unsplittable)


@pytest.fixture
def two_ranks(launch, monkeypatch):
    monkeypatch.chdir(launch[0])
    return launch[2]


def test_two_ranks_give_one_rank_s_gradients(two_ranks):
    expected = every_network()
    for result in two_ranks:
        torch.testing.assert_close(result["gradients"], expected, rtol=1e-4, atol=1e-6)


def assert_is_one_rank_s_run(folder, state, expected):
    torch.testing.assert_close(state, expected, rtol=1e-4, atol=1e-6)
    for tag in ("val_loss/ema", "val_samples/ema"):
        assert rows(folder)[-1][tag] == pytest.approx(rows("one")[-1][tag], rel=1e-5)
    grids = (np.array(Image.open(Path(run, "samples/step_00000002_val_generated_ema.png"))) for run in (folder, "one"))
    assert np.abs(next(grids).astype(int) - next(grids)).max() <= 1


def test_a_run_with_lora_validation_drawing_and_a_resume_is_one_rank_s(launch, two_ranks):
    assert_is_one_rank_s_run("ddp/straight", two_ranks[0]["ddp"], launch[1])
    assert_is_one_rank_s_run("fsdp2", two_ranks[0]["fsdp2"], launch[1])


@pytest.mark.slow
def test_two_groups_of_two_ranks_under_fsdp2(launch, two_ranks):
    assert_is_one_rank_s_run("four", run_ranks(4, on_fsdp2, "four")[0], launch[1])


def test_a_rank_keeps_little_more_than_half_the_activations(two_ranks):
    assert max(result["saved_bytes"] for result in two_ranks) < 0.6 * saved_bytes()  # The text is not split.


def test_what_cannot_be_split_is_refused_at_start_up(two_ranks):
    expected = ["no split_tokens", "Wan, Cosmos and Flux", "1 attention heads", "multiple of 3", "do not combine"]
    for message, words in zip(two_ranks[0]["refusals"], expected, strict=True):
        assert words in message
