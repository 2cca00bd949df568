from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pimm import HookBase
from pimm.models.sequence import TransformerShape, get_padding_stats
from pimm.tasks.language.hooks import sequence_packing
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from tests.support import assert_same, hooks, rows, run_ranks, scalars, train, train_until
from tests.tasks.language.language import LENGTHS, Tokens, packed_run, two_stream_run

PREFIX = "SequencePackingPadding/"
SHAPE = dict(layers=1, width=8, heads=2, kv_heads=2, head_size=4, mlp_width=24)


def reporting(every_n=3, **options):
    return hooks(dict(type="SequencePackingPadding", every_n=every_n, **options))


def reports(folder):
    """{step: {name: value}} of the hook's tags."""
    found = {
        row["step"]: {tag.removeprefix(PREFIX): value for tag, value in row.items() if tag.startswith(PREFIX)}
        for row in rows(folder)
    }
    return {step: report for step, report in found.items() if report}


def test_reports_at_the_start_and_every_n_steps_to_all_writers_and_only_observes():
    observed = train("run", **packed_run(), hooks=reporting())
    assert list(reports("run")) == [1, 3, 6]
    assert [step for step, _ in scalars("run")[PREFIX + "samples_per_pack"]] == [1, 3, 6]
    assert_same(observed, train("off", **packed_run(), hooks=reporting(0)))
    assert not reports("off")


def test_figures_cover_the_steps_since_the_last_report(monkeypatch):
    clock = count(step=0.5)
    monkeypatch.setattr(sequence_packing, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    collate = dict(type="TokenCollator", pad_to_multiple_of=2)
    train("run", **packed_run(collate=collate), hooks=reporting(peak_tflops=1e-6))
    tokens, positions = sum(LENGTHS), sum(length + length % 2 for length in LENGTHS)
    flops = 3 * sum(
        (2 * 8 * 4 * (2 * 2 + 2 * 2) + 6 * 8 * 24) * u + 4 * 2 * 4 * u * u + 2 * 8 * 259 * (u - 1) for u in LENGTHS
    )
    second_pass = {name: value for name, value in reports("run")[6].items() if not name.startswith("max_")}
    assert second_pass == pytest.approx(
        {
            "real_token_share": tokens / positions,
            "samples_per_pack": len(LENGTHS) / 5,
            "pack_fill": tokens / (5 * 32),
            "tokens_per_second": tokens / 1.5,
            "flops_per_step": flops / 3,
            "utilisation": flops / 1.5 / 1e6,
        }
    )


class Masked(Tokens):
    """Padded by the dataset, as a Hugging Face tokenizer pads."""

    def __getitem__(self, index):
        return {"attention_mask": (torch.arange(10) < self.lengths[index]).long()}


class MaskNet(torch.nn.Linear):
    def __init__(self):
        super().__init__(10, 1)

    def forward(self, batch):
        return {"loss": super().forward(batch["attention_mask"].float()).mean()}


@pytest.mark.parametrize("own_padding", [False, True])
def test_on_padded_batches_it_reports_what_packing_would_save(own_padding):
    data = dict(train=dict(type=Tokens, lengths=[2, 10]), collate="TokenCollator")
    changes = packed_run(**data, packing=None)
    if own_padding:
        changes |= dict(model=dict(type=MaskNet), data=dict(train=dict(type=Masked, lengths=[2, 10])))
    train("run", **changes, hooks=reporting(transformer=SHAPE))
    report = reports("run")[1]
    assert (report["real_token_share"], report["packing_would_save"]) == (0.6, 0.4)
    assert report["flops_per_step"] == 3 * TransformerShape(**SHAPE).forward_flops([2, 10])
    assert not report.keys() & {"samples_per_pack", "utilisation"}


@pytest.mark.parametrize("kind, other", [("video", "image"), ("image", "video")])
def test_two_streams_give_every_length_and_mark(kind, other):
    changes = two_stream_run(sizes=[(3, 20), (5, 130)], is_image=kind == "image")
    train("run", **changes, hooks=reporting())
    expected = {
        f"max_causal_len_{kind}_batch": 128,
        f"max_full_len_{kind}_batch": 256,
        f"max_causal_len_{other}_batch": 0,
        f"max_full_len_{other}_batch": 0,
        f"und_token_length_{kind}": 8,
        f"gen_token_length_{kind}": 156,
        "vision_token_length": 150,
        "action_token_length": 2,
        "sound_token_length": 4,
        "real_token_share": 164 / 384,
        "flops_per_step": 3 * TransformerShape(**SHAPE).forward_flops([3, 5], [23, 133]),
    }
    report = reports("run")[1]
    assert {name: report[name] for name in expected} == expected
    assert f"und_token_length_{other}" not in report


def test_marks_are_saved_with_their_run_and_reach_no_other():
    changes = two_stream_run() | dict(hooks=hooks(dict(type="ModelEMA")))
    marks = get_padding_stats(train_until(3, "long", **changes).module)
    assert marks["MAX_FULL_LEN_VIDEO_BATCH"] == 384
    short = train("short", **two_stream_run(sizes=[(3, 20)]))
    assert get_padding_stats() == get_padding_stats(short.module) == marks | {"MAX_FULL_LEN_VIDEO_BATCH": 128}

    class Check(HookBase):
        def before_train(self):
            self.trainer.marks = get_padding_stats()

    assert train("long", **changes | dict(resume=True, hooks=[*changes["hooks"], Check()])).marks == marks


class BestOnRankZero(HookBase):
    """Makes rank 0 save alone, which asks each hook for its state."""

    def after_step(self):
        if comm.is_main_process():
            self.trainer.comm_info["current_metric_value"] = float(self.trainer.global_step)


def _on_ranks():
    train("two", **packed_run(), hooks=[*reporting(), dict(type=BestOnRankZero)])
    train("grown", **packed_run(), hooks=reporting(), resume=True)


def test_figures_are_over_all_ranks_and_micro_batches():
    train("one", **packed_run(), hooks=reporting())
    train("accumulated", **packed_run() | dict(batch_size=1, gradient_accumulation_steps=2), hooks=reporting())
    train_until(2, "grown", **packed_run(), hooks=reporting())
    run_ranks(2, _on_ranks)
    one, accumulated, two, grown = (
        {step: report | {"tokens_per_second": 0} for step, report in reports(name).items()}
        for name in ("one", "accumulated", "two", "grown")
    )
    assert one == accumulated == two and grown[6] == one[6]
    assert grown[3]["flops_per_step"] < one[3]["flops_per_step"]  # The last step alone, which has one pack.


def test_batches_without_lengths_get_one_warning():
    train("run", hooks=reporting())
    assert Path("run/train.log").read_text().count("finds no lengths") == 1


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(peak_tflops=0), "must be above 0"),
        (dict(peak_tflops=100), "needs the model's FLOPs"),
        (dict(transformer=SHAPE | dict(layer=2)), "Did you mean 'layers'"),
        (dict(transformer=SHAPE | dict(width=0)), "width=0"),
        (dict(transformer="llama"), "must be dict"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        train("run", hooks=reporting(**options))


@pytest.mark.gpu
def test_on_cuda_the_counts_are_those_of_the_cpu():
    model = packed_run()["model"] | dict(width=32)
    for device in ("cpu", "cuda"):
        precision = dict(enable_amp=device == "cuda", amp_dtype="bfloat16")
        train(device, **packed_run() | dict(model=model), device=device, hooks=reporting(peak_tflops=1), **precision)
    for name in ("real_token_share", "samples_per_pack", "flops_per_step"):
        assert reports("cuda")[6][name] == reports("cpu")[6][name]
    assert rows("cuda")[0]["train_batch/loss"] == pytest.approx(rows("cpu")[0]["train_batch/loss"], rel=0.02)
