"""Sonata: a student learns to assign points to prototypes as its moving average does on other views.

Only the bias that balances the prototypes couples the samples of a batch. So before each step the teacher sees all the
micro-batches, and the bias is solved over all ranks. The step's gradient is then the same for any split.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from pimm.engines.hooks.default import HookBase
from pimm.models.builder import MODELS, build_model
from pimm.parallel.dtensors import local
from pimm.tasks.points.models.heads import check_width, up_cast
from pimm.tasks.points.models.point import Point, cloud_index
from pimm.tasks.points.models.ptv3 import PointTransformerV3m2
from pimm.tasks.points.models.sonata.masking import fingerprints, gaussian_noise, mask_cubes, scramble
from pimm.tasks.points.models.sonata.pairing import nearest_within
from pimm.tasks.points.models.sonata.prototypes import PrototypeHead, Targets, balance, distillation_losses
from pimm.tasks.points.models.sonata.schedules import Settings, WarmUp, cosine
from pimm.tasks.points.models.sonata.teaching import Teaching
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed
from pimm.utils.torch_compat import foreach_lerp_

Batch = Mapping[str, Any]


class _Term(NamedTuple):
    """One of the three losses."""

    weight: float
    #: The student's views, "global" or "local", and the heads of the student and the teacher.
    views: str
    head: str
    teacher_head: str


class _Observation(NamedTuple):
    """What the teacher has made of one micro-batch."""

    samples: list[int]
    teaching: Teaching
    #: By loss: how many pairs each of the teacher's points is in.
    uses: dict[str, Tensor]
    prototypes: dict[str, Tensor]


@MODELS.register_module("Sonata-v1m1")
class Sonata(nn.Module, HookBase):
    """Pre-trains a backbone on the views of `MultiViewGenerator`, with Pointcept's arguments and parameter names.

    `model(cloud, return_point=True)` returns the teacher's features of an ordinary cloud, as `point`. Lengths are in
    the unit of the views' coordinates.

    Args:
        backbone: An encoder with `enc_mode=True` and `mask_token=True`.
        head_in_channels: The sum of the channels of the backbone's last `up_cast_level + 1` stages.
        up_cast_level: How many finer stages' features are joined to the coarsest one's.
        teacher_custom: Changes to the backbone for the teacher, usually `dict(drop_path=0.0)`.
        head_hidden_channels, head_embed_channels, head_num_prototypes: A head's hidden width, output width and size.
        num_global_view, num_local_view: As many as `MultiViewGenerator` makes.
        mask_size_start, mask_size_base: The side of the cubes that are masked, at first and after the warm-up.
        mask_ratio_start, mask_ratio_base: The share of the cubes that are masked.
        teacher_temp_start, teacher_temp_base: The temperature of the teacher's scores.
        mask_size_warmup_ratio, mask_ratio_warmup_ratio, teacher_temp_warmup_ratio: The warm-ups' shares of the run.
        student_temp: The temperature of the student's scores.
        mask_jitter: The deviation of noise on the masked points' coordinates.
        mask_loss_weight: A masked view against the teacher's same view.
        roll_mask_loss_weight: A masked view against the teacher's other global view.
        unmask_loss_weight: A local view against the teacher's first global view.
        momentum_base: The share of itself that the teacher keeps at a step. It moves to `momentum_final` on a cosine.
        match_max_k: Has no effect, as in Pointcept.
        match_max_r: A student's point is paired with the nearest of the teacher's, if that is closer than this.
    """

    #: Whether all targets come from the teacher's `mask_head`.
    shares_teacher_head = False

    def __init__(
        self,
        backbone: Mapping[str, Any],
        head_in_channels: int,
        head_hidden_channels: int = 4096,
        head_embed_channels: int = 512,
        head_num_prototypes: int = 4096,
        teacher_custom: Mapping[str, Any] | None = None,
        num_global_view: int = 2,
        num_local_view: int = 4,
        mask_size_start: float = 0.1,
        mask_size_base: float = 0.4,
        mask_size_warmup_ratio: float = 0.05,
        mask_ratio_start: float = 0.3,
        mask_ratio_base: float = 0.7,
        mask_ratio_warmup_ratio: float = 0.05,
        mask_jitter: float | None = None,
        teacher_temp_start: float = 0.04,
        teacher_temp_base: float = 0.07,
        teacher_temp_warmup_ratio: float = 0.05,
        student_temp: float = 0.1,
        mask_loss_weight: float = 0.25,
        roll_mask_loss_weight: float = 0.25,
        unmask_loss_weight: float = 0.5,
        momentum_base: float = 0.996,
        momentum_final: float = 1.0,
        match_max_k: int = 8,
        match_max_r: float = 0.08,
        up_cast_level: int = 2,
    ) -> None:
        super().__init__()
        self.terms = self._terms(mask_loss_weight, roll_mask_loss_weight, unmask_loss_weight)
        if num_global_view not in (1, 2) or (num_global_view == 1 and roll_mask_loss_weight):
            raise ConfigError(f"num_global_view={num_global_view} must be 2, or 1 with roll_mask_loss_weight=0.")
        self.views = {"global": num_global_view, "local": num_local_view}
        self.head_in_channels = head_in_channels
        self.mask_jitter = mask_jitter
        self.student_temp = student_temp
        self.match_max_r = match_max_r
        self.up_cast_level = up_cast_level
        self._mask_size = WarmUp(mask_size_start, mask_size_base, mask_size_warmup_ratio)
        self._mask_ratio = WarmUp(mask_ratio_start, mask_ratio_base, mask_ratio_warmup_ratio)
        self._teacher_temp = WarmUp(teacher_temp_start, teacher_temp_base, teacher_temp_warmup_ratio)
        self._momentum = (momentum_base, momentum_final)
        self.settings = Settings(mask_size_start, mask_ratio_start, teacher_temp_start, momentum_base)

        def network(changes: Mapping[str, Any]) -> nn.ModuleDict:
            modules = nn.ModuleDict({"backbone": build_model({**backbone, **changes})})
            for name in dict.fromkeys(term.head for term in self.terms.values()):
                sizes = (head_hidden_channels, head_embed_channels, head_num_prototypes)
                modules[name] = PrototypeHead(head_in_channels, *sizes)
            return modules

        self.student = network({})
        self.teacher = network(teacher_custom or {}).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self._step_seed = 0
        #: During a step: the teacher's points by sample, and the balancing bias by loss.
        self._taught: dict[int, Teaching] = {}
        self._biases: dict[str, Tensor] = {}

    def _terms(self, mask_weight: float, roll_weight: float, unmask_weight: float) -> dict[str, _Term]:
        if min(mask_weight, roll_weight, unmask_weight) < 0 or mask_weight + roll_weight + unmask_weight == 0:
            raise ConfigError("The three loss weights must be at least 0, and one of them above 0.")
        shares_head = self.shares_teacher_head and mask_weight + roll_weight > 0
        terms = {
            "mask_loss": _Term(mask_weight, "global", "mask_head", "mask_head"),
            "roll_mask_loss": _Term(roll_weight, "global", "mask_head", "mask_head"),
            "unmask_loss": _Term(unmask_weight, "local", "unmask_head", "mask_head" if shares_head else "unmask_head"),
        }
        return {name: term for name, term in terms.items() if term.weight}

    def check_setup(self) -> None:
        if self.trainer.total_steps is None:
            raise ConfigError(
                "Sonata's schedules need the number of steps, which this data does not tell. Set max_iter."
            )

    def before_step(self) -> None:
        trainer = self.trainer
        self.set_step(trainer.global_step, trainer.total_steps or 1, trainer.cfg.seed)
        with trainer.parallel.autocast():
            self.prepare(trainer.comm_info["micro_batches"], trainer.parallel.data.sum)

    def after_step(self) -> None:
        self._taught = {}
        self._biases = {}
        if not self.trainer.step_result.is_skipped:
            self.update_teacher()
        self.trainer.log({f"params/{name}": value for name, value in self.settings._asdict().items()})

    def set_step(self, step: int, total: int, seed: int) -> None:
        self._step_seed = derive_seed(seed, "sonata", step)
        self.settings = Settings(
            self._mask_size.at(step, total),
            self._mask_ratio.at(step, total),
            self._teacher_temp.at(step, total),
            cosine(*self._momentum, step, total),
        )

    def prepare(self, batches: Sequence[Batch], total: Callable[[Tensor], Tensor]) -> None:
        """Run the teacher on a step's micro-batches, and balance its targets. `total` sums a tensor over the ranks."""
        # A micro-batch that repeats another only keeps the ranks' passes equal in number.
        seen = [self(batch, observe=True) for batch in batches]
        observations = list({tuple(observation.samples): observation for observation in seen}.values())
        self._biases = self._balance(observations, total)
        self._taught = {}
        for observation in observations:
            parts = observation.teaching.split(self.views["global"])
            self._taught.update(zip(observation.samples, parts, strict=True))

    @torch.no_grad()
    def update_teacher(self) -> None:
        teacher = [local(parameter) for parameter in self.teacher.parameters()]
        student = [local(parameter) for parameter in self.student.parameters()]
        foreach_lerp_(teacher, student, 1 - self.settings.momentum)

    def forward(self, batch: Batch, return_point: bool = False, observe: bool = False) -> Any:
        """`observe` is for `prepare`. It goes through `forward` so that sharded weights are gathered."""
        if return_point:
            return {"point": up_cast(self.teacher["backbone"](batch), self.up_cast_level)}
        if observe:
            return self._observe(batch)

        seeds = self._view_seeds(batch)
        samples = seeds[:: self.views["global"]].tolist()
        if all(sample in self._taught for sample in samples):
            teaching = Teaching.join([self._taught[sample] for sample in samples])
            biases = self._biases
        else:  # Outside a training step, the batch is balanced alone.
            observation = self._observe(batch)
            teaching = observation.teaching
            biases = self._balance([observation], lambda shares: shares)

        outputs: dict[str, Any] = {"loss": 0, "loss_count": len(samples)}
        for views, head in dict.fromkeys((term.views, term.head) for term in self.terms.values()):
            level = self._encode(self.student, self._student_input(batch, views, seeds))
            names = [name for name, term in self.terms.items() if term.views == views]
            targets = [self._targets(name, level, teaching, biases[name]) for name in names]
            embeddings = self.student[head](level.feat)
            loss, parts = distillation_losses(embeddings, _prototypes(self.student, head), self.student_temp, targets)
            outputs["loss"] = outputs["loss"] + loss
            outputs.update(zip(names, parts, strict=True))
        return outputs

    def _targets(self, loss: str, level: Point, teaching: Teaching, bias: Tensor) -> Targets:
        term = self.terms[loss]
        rows = self._pair(loss, level, teaching)
        return Targets(
            embeddings=teaching.embeddings[term.teacher_head],
            rows=rows.clamp(min=0),
            prototypes=_prototypes(self.teacher, term.teacher_head),
            temperature=self.settings.teacher_temp,
            bias=bias,
            weights=_pair_weights(rows >= 0, level),
            loss_weight=term.weight,
        )

    @torch.no_grad()
    def _observe(self, batch: Batch) -> _Observation:
        seeds = self._view_seeds(batch)
        level = self._encode(self.teacher, self._views_of(batch, "global", "teacher"))
        heads = dict.fromkeys(term.teacher_head for term in self.terms.values())
        teaching = Teaching(level.origin_coord, level.offset, {head: self.teacher[head](level.feat) for head in heads})

        # Pairs depend on geometry alone, so the student's features are not needed yet.
        kinds = {term.views for term in self.terms.values()}
        levels = {views: self._student_geometry(self._student_input(batch, views, seeds)) for views in sorted(kinds)}
        uses = {}
        for name, term in self.terms.items():
            rows = self._pair(name, levels[term.views], teaching)
            uses[name] = rows.new_zeros(len(level.feat)).index_add_(0, rows.clamp(min=0), (rows >= 0).long())
        prototypes = {head: _prototypes(self.teacher, head) for head in heads}
        return _Observation(seeds[:: self.views["global"]].tolist(), teaching, uses, prototypes)

    def _balance(self, observations: Sequence[_Observation], total: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        biases: dict[str, Tensor] = {}
        for head, prototypes in observations[0].prototypes.items():
            names = [name for name, term in self.terms.items() if term.teacher_head == head]
            parts = [
                (seen.teaching.embeddings[head], torch.stack([seen.uses[name] for name in names]))
                for seen in observations
            ]
            biases.update(zip(names, balance(parts, prototypes, self.settings.teacher_temp, total), strict=True))
        return biases

    def _view_seeds(self, batch: Batch) -> Tensor:
        """One for each global view. A sample's first also names it within the step."""
        if "global_offset" not in batch:
            raise ConfigError("Sonata needs the views of MultiViewGenerator, and 'global_offset' among Collect's keys.")
        marks = fingerprints(batch["global_coord"], batch["global_offset"])
        count = self.views["global"]
        local_views = len(batch["local_offset"]) if "unmask_loss" in self.terms else 0
        if len(marks) % count or local_views not in (0, len(marks) // count * self.views["local"]):
            raise ConfigError("num_global_view and num_local_view must be MultiViewGenerator's numbers of views.")
        of_sample = marks.view(-1, count).sum(dim=1, keepdim=True) + self._step_seed
        return scramble(scramble(of_sample) + torch.arange(count, device=marks.device)).flatten()

    def _views_of(self, batch: Batch, views: str, reader: str) -> Point:
        point = Point({key: batch[f"{views}_{key}"] for key in ("feat", "coord", "origin_coord", "offset")})
        point.grid_size = torch.as_tensor(batch["grid_size"]).reshape(-1)[:1]
        if self.training:
            point.curve_seed = derive_seed(self._step_seed, reader, views)
        return point

    def _student_input(self, batch: Batch, views: str, seeds: Tensor) -> Point:
        point = self._views_of(batch, views, "student")
        if views == "local":
            return point
        point.mask = mask_cubes(point.coord, point.offset, seeds, self.settings.mask_size, self.settings.mask_ratio)
        if self.mask_jitter:
            noise = gaussian_noise(point.offset, seeds, len(point.coord)).clamp(max=2) * self.mask_jitter
            point.coord = point.coord + noise * point.mask[:, None]
        return point

    def _encode(self, network: nn.ModuleDict, point: Point) -> Point:
        level = up_cast(network["backbone"](point), self.up_cast_level)
        check_width(level.feat, "head_in_channels", self.head_in_channels)
        return level

    def _student_geometry(self, point: Point) -> Point:
        backbone = self.student["backbone"]
        if isinstance(backbone, PointTransformerV3m2):
            return backbone.pooled(point, len(backbone.stride) - self.up_cast_level)
        return self._encode(self.student, point)

    def _pair(self, loss: str, level: Point, teaching: Teaching) -> Tensor:
        """For each of the student's points, the teacher's point that it learns from, or -1."""
        views = level.batch
        if loss == "roll_mask_loss":
            views = views ^ 1
        elif loss == "unmask_loss":
            views = views // self.views["local"] * self.views["global"]
        taught_views = cloud_index(teaching.offset, len(teaching.coord))
        clouds = len(teaching.offset)
        return nearest_within(level.origin_coord, views, teaching.coord, taught_views, clouds, self.match_max_r)


@MODELS.register_module("Sonata-v1m2")
class SonataSharedHead(Sonata):
    """`Sonata-v1m1`, with all targets from the teacher's `mask_head`."""

    shares_teacher_head = True


def _pair_weights(is_paired: Tensor, level: Point) -> Tensor:
    """The weights of a mean within each view, and then over the views. A view without pairs counts as 0."""
    pairs = torch.zeros_like(level.offset).index_add_(0, level.batch, is_paired.long())
    return is_paired / (pairs.clamp(min=1) * len(pairs)).double()[level.batch]


def _prototypes(network: nn.ModuleDict, head: str) -> Tensor:
    return cast(PrototypeHead, network[head]).prototypes()
