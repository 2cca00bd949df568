"""Brings a checkpoint of an earlier format up to the current one.

Version 2 keys the signature, the values that a resume refuses to change, by identifiers. Version 1 used phrases.
It also planned packs with another tolerance, which its runs keep.
Version 3 only adds entries: the optimizer's layout, the model's training state, a trainer's further attributes,
postponed hooks, and in the metadata the records and the digest of the data.
"""

from typing import Any

#: Each key of the signature, and what an error calls it.
SIGNATURE_NAMES = {
    "dataset_length": "the length of data.train",
    "step_size": "batch_size x gradient_accumulation_steps",
    "accumulation": "gradient_accumulation_steps",
    "passes_per_round": "epoch / eval_epoch (the passes in a round)",
    "steps_per_round": "the number of steps in a round",
    "data_ranks": "the number of ranks (which a stream, replay or a loader of your own depends on)",
    "stream_readers": "the number of ranks among which pimm splits the stream",
    "optimizer_type": "optimizer.type",
    "buckets": "the digest of the samples' buckets",
    "packing_capacity": "data.packing.capacity",
    "packing_overflow": "data.packing.overflow",
    "packing_buffer_size": "data.packing.buffer_size",
    "packing_tolerance": "data.packing.tolerance",
    "packing_lengths": "the digest of the samples' lengths",
    "replay_cache_size": "data.replay.cache_size",
    "replay_concat_size": "data.replay.concat_size",
    "replay_max_bytes": "data.replay.max_bytes",
    "replay_copies": "the number of copies of data.replay.augment",
}

_VERSION_1_KEYS = {
    "the length of data.train": "dataset_length",
    "batch_size x gradient_accumulation_steps": "step_size",
    "batch_size (data.replay is on)": "batch_size",
    "gradient_accumulation_steps": "accumulation",
    "epoch / eval_epoch (passes in a round)": "passes_per_round",
    "the steps in a round": "steps_per_round",
    "the number of ranks (data.train is a stream)": "data_ranks",
    "the number of ranks (data.replay is on)": "data_ranks",
    "the number of ranks (the loader is your own)": "data_ranks",
    "optimizer.type": "optimizer_type",
    "data.packing.capacity": "packing_capacity",
    "data.packing.overflow": "packing_overflow",
    "data.packing.buffer_size": "packing_buffer_size",
    "the digest of the samples' lengths": "packing_lengths",
    "data.replay.cache_size": "replay_cache_size",
    "data.replay.concat_size": "replay_concat_size",
    "data.replay.max_bytes": "replay_max_bytes",
    "the number of copies of data.replay.augment": "replay_copies",
}


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """`content`, changed in place to what the current version would have stored."""
    content["run"] = upgrade_metadata(content["run"], content["format_version"])
    return content


def upgrade_metadata(metadata: dict[str, Any], version: int | None) -> dict[str, Any]:
    """The metadata of a run, from a checkpoint or a `run.json` of that format, as the current one has it."""
    if version != 1 or "signature" not in metadata:
        return metadata
    old = dict(metadata["signature"])
    if packing := old.pop("data.packing", None):
        old |= packing | {"packing_tolerance": 1e-3}
    return metadata | {"signature": {_VERSION_1_KEYS.get(key, key): value for key, value in old.items()}}
