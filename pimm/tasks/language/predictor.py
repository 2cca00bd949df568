"""Generates a trained language model's answers to records, for `pimm predict` and `pimm.load_predictor`."""

import argparse
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from pimm.config import make_config
from pimm.config.hardware import has_bfloat16
from pimm.datasets.loading.device import to_device
from pimm.datasets.sources.decoding import Limits
from pimm.datasets.sources.files import find_files
from pimm.evaluation.predictor import PREDICTORS, Predictor
from pimm.evaluation.trained import TrainedModel
from pimm.models.builder import MODELS
from pimm.parallel.parallel import pick_device
from pimm.tasks.language.data.conversations import EXTENSIONS, JsonConversations
from pimm.tasks.language.data.images import ImageFolder
from pimm.tasks.language.encoders.records import parse_record, with_empty_answer
from pimm.tasks.language.encoders.samples import ImageTextSample
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder, build_encoder, find_encoder
from pimm.tasks.language.generation import Answer, Prompter
from pimm.tasks.language.models import saving
from pimm.tasks.language.models.hugging_face import HuggingFaceCausalLM, HuggingFaceVisionLanguageModel
from pimm.tasks.language.models.loading import Pretrained
from pimm.utils import comm
from pimm.utils.errors import ConfigError, SampleError, raise_storage_error
from pimm.utils.fs import AnyPath, as_path
from pimm.utils.fs.outputs import OutputFolder
from pimm.utils.memory import in_halves
from pimm.utils.progress import track
from pimm.utils.seeding import derive_seed

logger = logging.getLogger("pimm")

Record = Mapping[str, Any]

_MAX_NEW_TOKENS = 512
_BATCH_SIZE = 8
_BATCHES_SORTED_TOGETHER = 16


@PREDICTORS.register_module()
class LanguagePredictor(Predictor):
    """Answers chats with the prompts, the weights and the stops that an export of the run has."""

    def __init__(self, trained: TrainedModel) -> None:
        entry = find_encoder(trained.cfg.data)
        assert entry is not None
        self._adopt(trained.build_model(), build_encoder(entry), trained.device)

    def _adopt(self, model: Any, encoder: MultiModalTaskEncoder, device: torch.device) -> None:
        if model.quantize is None:
            model.merge_adapter()
        model.transformer.generation_config = saving.generation_config(model.transformer.generation_config, encoder)
        self.model: HuggingFaceCausalLM = model.to(device).eval()
        self.encoder = encoder
        self.device = device

    @classmethod
    def serves(cls, trained: TrainedModel) -> bool:
        kind = MODELS.resolve(trained.cfg.model["type"]) if isinstance(trained.cfg.model, Mapping) else None
        is_ours = isinstance(kind, type) and issubclass(kind, HuggingFaceCausalLM)
        return is_ours and find_encoder(trained.cfg.get("data")) is not None

    @classmethod
    def open_export(cls, folder: AnyPath) -> "LanguagePredictor | None":
        has_model = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
        if not has_model or not (folder / "tokenizer_config.json").exists():
            return None
        name = str(folder)
        device = pick_device(make_config({}))
        kind = HuggingFaceVisionLanguageModel if Pretrained(name).has_vision() else HuggingFaceCausalLM
        model = kind(name, packed=False, dtype=_export_dtype(folder, device), float32_weights=False)
        predictor = cls.__new__(cls)
        predictor._adopt(model, MultiModalTaskEncoder(processor=name), device)
        return predictor

    def __call__(
        self,
        questions: str | Record | Sequence[str | Record],
        max_new_tokens: int = _MAX_NEW_TOKENS,
        batch_size: int = _BATCH_SIZE,
        **generation: Any,
    ) -> str | list[str]:
        """The answer to a user's message or to a record, or a list of answers for a list of those.

        `generation` holds more options of transformers' `generate`. Without them it decodes greedily.
        """
        if isinstance(questions, str | Mapping):
            return self([questions], max_new_tokens, batch_size, **generation)[0]
        image_token = self.encoder.sample_config.image_token.token_str
        images = ImageFolder(".", Limits())
        prompts = []
        for number, question in enumerate(questions):
            record = {"messages": [{"role": "user", "content": question}]} if isinstance(question, str) else question
            sample = parse_record(with_empty_answer(record), f"question {number}", image_token, images.load)
            prompts.append(self._prompt(sample, max_new_tokens))
        answers = self._answers(prompts, batch_size, {"max_new_tokens": max_new_tokens, **generation})
        return [answer.text for answer in answers]

    def _prompt(self, sample: Any, max_new_tokens: int) -> ImageTextSample:
        prompt = self.encoder.encode_prompt(sample)
        positions = getattr(self.model.transformer.config, "n_positions", None)
        if positions is not None and len(prompt.tokens) + max_new_tokens > positions:
            raise ValueError(
                f"the prompt's {len(prompt.tokens)} tokens and {max_new_tokens} new ones do not fit in the model's "
                f"{positions} positions. Lower --max-new-tokens"
            )
        return prompt

    def _answers(self, prompts: Sequence[ImageTextSample], batch_size: int, options: Record) -> list[Answer]:
        """In the order of `prompts`, though those of like length share a batch."""
        config = self.model.transformer.generation_config
        prompter = Prompter(self.encoder, config.eos_token_id or (), config.stop_strings or (), options)
        size = batch_size if self.model.generates_in_batches else 1
        order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number].tokens))
        answers = []
        for start in range(0, len(order), size):
            batch = [prompts[number] for number in order[start : start + size]]
            for part in in_halves(partial(self._generate, prompter), batch):
                answers += part
        return [answer for _, answer in sorted(zip(order, answers, strict=True))]

    @torch.no_grad()
    def _generate(self, prompter: Prompter, prompts: Sequence[ImageTextSample]) -> list[Answer]:
        batch = to_device(prompter.batch(prompts), self.device)
        return prompter.answers(self.model(batch | {"generate": prompter.options})["generated"])

    # The command.

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--max-new-tokens", type=int, default=_MAX_NEW_TOKENS, help="the longest answer")
        parser.add_argument("--temperature", type=float, default=0.0, help="0 decodes greedily, and more samples")
        parser.add_argument("--seed", type=int, default=0, help="what sampling starts from")
        parser.add_argument("--batch-size", type=int, default=_BATCH_SIZE, help="prompts that are answered at once")
        parser.add_argument("--image-folder", metavar="DIR", help="where the images lie, if not beside the records")

    def predict_files(self, inputs: list[AnyPath], output: OutputFolder, args: argparse.Namespace) -> int:
        if min(args.max_new_tokens, args.batch_size) < 1 or not args.temperature >= 0:
            raise ConfigError("--max-new-tokens and --batch-size must be at least 1, and --temperature at least 0.")
        sources = _by_result_name(find_files([str(path) for path in inputs], EXTENSIONS, "INPUT"))
        for name, source in sources.items():
            comm.on_main(output.check, name, source)
        failures = 0
        for name, source in sources.items():
            if not comm.on_main(output.is_finished, name, source):
                self._predict_file(source, name, output, args)
            failures += comm.on_main(_report, output, name)
        return int(failures > 0)

    def _predict_file(self, source: str, name: str, output: OutputFolder, args: argparse.Namespace) -> None:
        dataset = JsonConversations(source, args.image_folder, encoder=self.encoder)
        results = track(self._results(dataset, args), len(dataset), f"Answering {as_path(source).name}")
        if not comm.is_main_process():
            list(results)
            return
        with output.writing(name, source) as path, open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            for result in results:
                file.write(json.dumps(result, ensure_ascii=False, default=_as_json) + "\n")

    def _results(self, dataset: JsonConversations, args: argparse.Namespace) -> Iterator[Record]:
        """Each record with its answer, in the file's order, on rank 0. All ranks share the work."""
        ranks = comm.get_world_size()
        window = args.batch_size * _BATCHES_SORTED_TOGETHER * ranks
        for start in range(0, len(dataset), window):
            indices = range(start + comm.get_rank(), min(start + window, len(dataset)), ranks)
            torch.manual_seed(derive_seed(args.seed, "answers", indices.start))
            parts = comm.gather(self._answer_records(dataset, indices, args))
            results = {index: result for part in parts for index, result in part.items()}
            yield from (results[index] for index in sorted(results))

    def _answer_records(self, dataset: JsonConversations, indices: range, args: argparse.Namespace) -> dict[int, Any]:
        results: dict[int, dict[str, Any]] = {}
        prompts = {}
        for index in indices:
            results[index] = {}
            try:
                record = dataset.record(index)
                results[index].update(record if isinstance(record, Mapping) else {})
                prompts[index] = self._prompt(dataset.parse(with_empty_answer(record), index), args.max_new_tokens)
            except (OSError, ValueError, TypeError, SampleError) as error:
                raise_storage_error(error)
                results[index].update(prediction=None, finish_reason="error", error=str(error))

        options = {"max_new_tokens": args.max_new_tokens}
        if args.temperature:
            options |= {"do_sample": True, "temperature": args.temperature}
        for index, answer in zip(prompts, self._answers(list(prompts.values()), args.batch_size, options), strict=True):
            results[index].update(prediction=answer.text, finish_reason="stop" if answer.has_stopped else "length")
        return results


def _export_dtype(folder: AnyPath, device: torch.device) -> str:
    """The type that a model was exported in. An adapter names none, and gets the device's best."""
    if not (folder / "config.json").exists():
        return "bfloat16" if device.type == "cuda" and has_bfloat16() else "float32"
    config = json.loads((folder / "config.json").read_bytes())
    return "bfloat16" if config.get("dtype", config.get("torch_dtype")) == "bfloat16" else "float32"


def _by_result_name(sources: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for source in sources:
        name = re.sub(r"(?i)(\.(jsonl?|parquet|gz|bz2|xz))+$", "", as_path(source).name) + ".jsonl"
        if named.setdefault(name, source) != source:
            raise ConfigError(f"{named[name]} and {source} would both be written as {name}. Rename one.")
    return named


def _as_json(value: object) -> str | None:
    """For what a table holds and JSON does not: an image's bytes are left out, and a date becomes text."""
    return None if isinstance(value, bytes) else str(value)


def _report(output: OutputFolder, name: str) -> int:
    """Say how the records of a result ended, and return the number that got no answer."""
    path = output.folder / name
    reasons = {"stop": 0, "length": 0, "error": 0}
    with open(path, encoding="utf-8", newline="\n") as file:
        for line, result in enumerate(map(json.loads, file), 1):
            reasons[result["finish_reason"]] += 1
            if result["finish_reason"] == "error" and reasons["error"] == 1:
                logger.warning(f"{path}:{line} is the first record with no answer: {result['error']}")
    logger.info(
        f"{path} holds {reasons['stop']} whole answers, {reasons['length']} that --max-new-tokens cut off, "
        f"and {reasons['error']} errors."
    )
    return reasons["error"]
