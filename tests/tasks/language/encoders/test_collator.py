import pytest
import torch

from pimm.datasets.multimodal import (
    ImageTextRawBatch,
    ImageTextSample,
    InterleavedSample,
    PackedImageTextRawBatch,
    PackedSeqParams,
    TextSample,
    TokenCollator,
    convert_to_packed,
    predict_seq_len,
)
from pimm.utils.errors import ConfigError
from tests.tasks.language.language import byte_encoder, mixed_samples, picture


def test_convert_to_packed_gives_the_known_offsets():
    tokens = [torch.tensor([1, -200, 2, 3, 4]), torch.arange(10)]
    tokens, labels, positions, mask, params = convert_to_packed(tokens, [row.abs() for row in tokens], 576, -200, -100)
    assert params.cu_seqlens_q.tolist() == params.cu_seqlens_kv.tolist() == [0, 580, 590]
    assert params.cu_seqlens_q_padded.tolist() == params.cu_seqlens_kv_padded.tolist() == [0, 640, 704]
    assert (params.max_seqlen_q, params.qkv_format, params.cu_seqlens_q.dtype) == (640, "thd", torch.int32)
    assert positions.tolist() == [[*range(65), *range(64)]]
    assert mask.tolist() == [[1] * 5 + [0] * 60 + [1] * 10 + [0] * 54]
    assert tokens.shape == labels.shape == (1, 129)


def test_lengths_count_tiles():
    tokens = torch.tensor([1, -200, -200])
    assert predict_seq_len(tokens, -200, 10) == 21
    assert predict_seq_len(tokens, -200, 10, [3, 2]) == 51
    assert convert_to_packed([[1, -200]], [[2, 3]], 10, -200, -100, 4)[0].tolist() == [[1, -200, 0]]
    assert convert_to_packed([tokens], [tokens], 10, -200, -100, 1, num_image_tiles=[[3, 2]])[4].max_seqlen_q == 51
    with pytest.raises(ValueError, match="2 image placeholders, but tiles for 1"):
        predict_seq_len(tokens, -200, 10, [3])


def test_padding_uses_the_pad_and_ignore_ids_and_adds_no_images():
    encoder = byte_encoder()
    samples = [encoder.encode_sample(sample) for sample in mixed_samples()]
    batch = encoder.encode_batch(encoder.batch(samples))
    for row, sample in enumerate(samples):
        size = len(sample.tokens)
        assert torch.equal(batch["tokens"][row, :size], sample.tokens)
        assert (batch["tokens"][row, size:] == 256).all() and (batch["labels"][row, size:] == -100).all()
        assert not batch["loss_mask"][row, size:].any()
    assert batch["num_media_tiles"].tolist() == [1, 4, 3, 2] and batch["media"].shape == (10, 3, 4, 4)
    assert batch["attention_mask"] is None and "packed_seq_params" not in batch
    assert batch["__keys__"] == ["text", "vqa", "mixed", "caption", "short"]


def test_packs_do_not_overflow_through_rounding_or_tiles():
    encoder = byte_encoder(packed_sequence=True, packed_sequence_size=128, num_image_embeddings_per_tile=20)
    short = [encoder.encode_sample(TextSample(text="a"))] * 5
    tiled = [encoder.encode_sample(InterleavedSample(sequence=["a", picture(0, 8, 8)]))] * 2
    packs = [encoder.pack_selected_samples(group) for group in encoder.select_samples_to_pack(short + tiled)]
    assert sorted(int(pack.packed_seq_params.cu_seqlens_q_padded[-1]) for pack in packs) == [64, 128, 128, 128, 128]
    with pytest.raises(ConfigError, match="'long' has length 192"):
        encoder.select_samples_to_pack([encoder.encode_sample(TextSample(__key__="long", text="a" * 130))])


def test_positions_still_restart_in_a_batch_of_several_packs():
    encoder = byte_encoder(pad_to_multiple_of=4)
    a, b, c = (encoder.encode_sample(TextSample(__key__=text, text=text)) for text in ("aaaa", "b", "cc"))
    raw = encoder.batch([encoder.pack_selected_samples([a, b]), encoder.pack_selected_samples([c])])
    batch = encoder.encode_batch(raw)
    assert isinstance(raw, PackedImageTextRawBatch) and raw.__keys__ == ["aaaa,b", "cc"]
    assert batch["position_ids"].tolist() == [[*range(8), *range(4), *range(4)]]
    assert batch["packed_seq_params"].cu_seqlens_q.tolist() == [0, 5, 7, 10]
    assert batch["packed_seq_params"].cu_seqlens_q_padded.tolist() == [0, 8, 12, 16]
    assert batch["tokens"][0, 5:8].tolist() == [256] * 3 and batch["labels"][0, 5:8].tolist() == [-100] * 3


def test_packed_sequence_packs_an_ordinary_batch():
    assert byte_encoder(packed_sequence=True)(mixed_samples())["layout"].packs == 1
    assert byte_encoder(packed_sequence=True, packed_sequence_size=256)(mixed_samples())["layout"].packs == 2


def test_truncation_never_splits_an_image():
    encoder = byte_encoder()
    sample = encoder.encode_sample(InterleavedSample(sequence=["a", picture(0, 8, 4), "b", picture(1), "cd"]))
    cuts = [encoder.truncate(sample, room) for room in range(1, 17)]
    assert [encoder.sample_length(cut) for cut in cuts] == [1, *[2] * 8, 10, *[11] * 4, 15, 16]
    assert all(len(cut.images) == sum(cut.num_image_tiles) for cut in cuts)


def test_both_conventions_of_token_dicts():
    def labels(**sample):
        return TokenCollator()([sample])["labels"][0].tolist()

    assert labels(input_ids=[1, 2, 3]) == labels(tokens=[1, 2, 3]) == [2, 3, -100]
    assert labels(input_ids=[1, 2, 3], labels=[-100, -100, 3]) == [-100, 3, -100]
    assert labels(tokens=[1, 2, 3], labels=[2, 3, 4]) == [2, 3, 4]
    assert labels(input_ids=[0, 1, 2], attention_mask=[0, 1, 1]) == [2, -100]
    with pytest.raises(ValueError, match="equally long"):
        labels(tokens=[1, 2], labels=[1])


def test_other_keys_of_token_dicts_reach_the_batch():
    collator = TokenCollator()
    dicts = [dict(input_ids=[1] * size, index=size, name=str(size)) for size in (3, 2, 4)]
    dicts[2]["note"] = "last"
    a, b, c = map(collator.prepare, dicts)
    for batch in (collator(dicts), collator.collate_packs([[a, b], [collator.truncate(c, 2)]])):
        assert (batch["index"].tolist(), batch["name"]) == ([3, 2, 4], ["3", "2", "4"])
        assert batch["note"] == [None, None, "last"]


def test_samples_filled_by_hand_need_only_what_is_not_evident():
    encoder, rows = byte_encoder(), dict(tokens=[1, -200, 2], labels=[-100, 2, 3])
    samples = [
        ImageTextSample(**rows, images=torch.ones(3, 3, 4, 4)),
        ImageTextSample(**rows, images=torch.ones(3, 4, 4), num_image_tiles=torch.tensor([1])),
        ImageTextSample(tokens=torch.tensor([5]), labels=torch.tensor([6]), images=None),
        encoder.prepare(dict(input_ids=rows["tokens"], images=torch.ones(2, 3, 4, 4))),
    ]
    assert [encoder.sample_length(sample) for sample in samples] == [14, 6, 1, 10]
    for raw in (encoder.batch(samples), encoder.batch([encoder.pack_selected_samples(samples)])):
        batch = encoder.encode_batch(raw)
        assert batch["num_media_tiles"].tolist() == [3, 1, 2] and batch["loss_mask"].sum() == 6
    with pytest.raises(ValueError, match="0 image placeholders .* 1 tiles"):
        encoder.batch([ImageTextSample(tokens=[1], labels=[2], images=torch.ones(1, 3, 4, 4))])


def test_batches_and_offsets_can_be_made_by_hand():
    ones = torch.ones(2, 3, dtype=torch.int64)
    raw = ImageTextRawBatch(tokens=ones, labels=ones, loss_mask=ones.float(), attention_mask=ones)
    batch = byte_encoder().encode_batch(raw)
    assert batch["attention_mask"] is ones and batch["position_ids"].tolist() == [[0, 1, 2]] * 2
    offsets = torch.tensor([0, 3, 8], dtype=torch.int32)
    params = PackedSeqParams(cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
    assert (params.seqlens_padded, params.max_seqlen_kv) == ((3, 5), 5)
