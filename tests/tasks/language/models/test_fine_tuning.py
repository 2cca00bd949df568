"""The chunked loss, the router's loss, LoRA and bfloat16 in the wrappers of transformers' models."""

import pytest
import torch

from pimm.datasets.multimodal import TokenCollator
from pimm.models.sequence import HuggingFaceCausalLM
from pimm.utils.errors import ConfigError
from tests.tasks.language.language import Tokens, gradients
from tests.tasks.language.pretrained import TEXT, save_tiny

LLAMA = dict(model_type="llama", **TEXT)
MIXTRAL = dict(model_type="mixtral", num_local_experts=4, num_experts_per_tok=2, router_aux_loss_coef=0.5, **TEXT)
COLLATOR = TokenCollator(pad_to_multiple_of=4)
SAMPLES = [COLLATOR.prepare(sample) for sample in Tokens([9, 30, 2, 17])]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | dict(tie_word_embeddings=True),
        dict(model_type="phi", **TEXT),
        dict(model_type="gemma2", head_dim=8, final_logit_softcapping=2.0, **TEXT),
        dict(model_type="granite", logits_scaling=4.0, **TEXT),
        dict(model_type="falcon_h1", lm_head_multiplier=0.3, mamba_d_ssm=16, mamba_n_heads=2, mamba_d_state=4, **TEXT),
        MIXTRAL,
    ],
    ids=["tied", "bias", "capped", "scaled", "unusual head", "experts"],
)
def test_the_loss_and_its_gradients_are_those_of_transformers(config, monkeypatch):
    monkeypatch.setattr("pimm.tasks.language.models.head._LOGITS_AT_ONCE", 1)
    monkeypatch.setattr("pimm.tasks.language.models.head._FEWEST_ROWS", 4)
    model, ids = HuggingFaceCausalLM(config=config, packed=False), Tokens([19])[0]["input_ids"]
    labels = ids.masked_fill(torch.arange(19) % 5 == 2, -100)
    ours = gradients(model, TokenCollator()([dict(input_ids=ids, labels=labels)]))
    options = dict(output_router_logits=True) if config is MIXTRAL else {}
    loss = model.model(ids[None], labels=labels[None], use_cache=False, **options).loss
    assert_close(ours, (loss, torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])))


@pytest.mark.parametrize("training", [True, False])
def test_the_logits_of_a_whole_pack_never_exist(training, monkeypatch):
    monkeypatch.setattr("pimm.tasks.language.models.head._LOGITS_AT_ONCE", 1)
    monkeypatch.setattr("pimm.tasks.language.models.head._FEWEST_ROWS", 8)
    model, batch = HuggingFaceCausalLM(config=LLAMA).train(training), COLLATOR.collate_packs([SAMPLES])
    with torch.profiler.profile(record_shapes=True) as profile:
        gradients(model, batch)
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes if shape[-1:] == [400]}
    assert max(torch.Size(shape[:-1]).numel() for shape in shapes - {(32, 400)}) == 8


@pytest.mark.parametrize("packed", [True, None])
def test_the_router_loss_does_not_depend_on_how_a_batch_is_split(packed, monkeypatch):
    if not packed:
        monkeypatch.setattr("pimm.tasks.language.models.base.isolate_samples", lambda model: "it is told not to")
    model = HuggingFaceCausalLM(config=MIXTRAL, packed=packed)
    together = gradients(model, COLLATOR.collate_packs([SAMPLES]))
    assert_close(together, gradients(model, COLLATOR(SAMPLES)))
    counts = torch.stack([sample.loss_mask.sum() for sample in SAMPLES])
    losses, grads = zip(*(gradients(model, COLLATOR([sample])) for sample in SAMPLES), strict=True)
    assert_close(together, (counts @ torch.stack(losses) / counts.sum(), counts @ torch.stack(grads) / counts.sum()))
    outputs = model(COLLATOR(SAMPLES))
    assert_close(outputs["loss"] - 0.5 * outputs["router_loss"], model.eval()(COLLATOR(SAMPLES))["loss"])


@pytest.mark.parametrize(("float32_weights", "least", "most"), [(True, 0.99, 1), (False, 0, 0.1)])
def test_bfloat16_weights_move_unless_the_user_opts_out(float32_weights, least, most, caplog):
    from pimm.optim.optimizers import build_optimizer

    model = HuggingFaceCausalLM(config=LLAMA, dtype="bfloat16", float32_weights=float32_weights)
    layer, seen = model.model.model.layers[0].mlp.up_proj, []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    before, optimizer = layer.weight.clone(), build_optimizer(dict(type="AdamW", lr=1e-5), model)
    gradients(model, COLLATOR.collate_packs([SAMPLES]))
    optimizer.step()
    assert seen == [torch.bfloat16] and least <= (layer.weight != before).float().mean() <= most
    assert ("rounds small updates away" in caplog.text) != float32_weights


def test_a_state_dict_leaves_out_frozen_pretrained_weights_and_checks_their_source():
    model = HuggingFaceCausalLM(save_tiny("base", "llama"), lora=dict(r=2))
    state = model.state_dict()
    assert all("lora_" in key for key in state.keys() - {"pretrained_source"}) and len(state) == 9
    HuggingFaceCausalLM(save_tiny("moved", "llama"), lora=dict(r=2)).load_state_dict(state)
    with pytest.raises(ConfigError, match="came from '.*base'.*pretrained='.*other' differ"):
        HuggingFaceCausalLM(save_tiny("other", "llama", seed=1), lora=dict(r=2)).load_state_dict(state)
    assert len(HuggingFaceCausalLM(config=LLAMA, lora=dict(r=2)).state_dict()) > 20  # These cannot be loaded again.


def test_a_weight_that_was_ever_thawed_is_kept():
    model, fresh = (HuggingFaceCausalLM(save_tiny("base", "llama"), freeze=["norm"]) for _ in range(2))
    weight = model.model.model.norm.weight.requires_grad_()
    gradients(model.requires_grad_(), COLLATOR(SAMPLES))
    weight.requires_grad_(False).add_(1)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.state_dict()["model.model.norm.weight"], weight)


def test_wrong_lora_settings_are_named():
    with pytest.raises(ConfigError, match="Did you mean 'lora_alpha'"):
        HuggingFaceCausalLM(config=LLAMA, lora=dict(lora_alfa=2))
    with pytest.raises(ConfigError, match="lora: .*query"):
        HuggingFaceCausalLM(config=LLAMA, lora=dict(target_modules=["query"]))
