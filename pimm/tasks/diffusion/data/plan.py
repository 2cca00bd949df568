"""What the files' headers tell before training: each file's shape, and which files are bad or cut off."""

from collections.abc import Sequence
from typing import NamedTuple

from pimm.tasks.diffusion.data.buckets import Buckets, ClipShape
from pimm.tasks.diffusion.data.clips import cut_off_note, too_short_note
from pimm.tasks.diffusion.data.headers import Header, read_headers
from pimm.tasks.diffusion.data.items import Item, Kind
from pimm.tasks.diffusion.models.protocol import ClipRules
from pimm.utils.errors import BadFileError


class ClipSettings(NamedTuple):
    """A dataset's arguments that decide the shape and the pace of its clips."""

    full: ClipShape
    stride: int
    fps: float | None
    buckets: bool | Sequence[Sequence[int]]

    def shapes_to_check(self) -> list[ClipShape]:
        """Those that the user has named."""
        if isinstance(self.buckets, bool):
            return [self.full]
        return [ClipShape(*(self.full.frames, *shape)[-3:]) for shape in self.buckets]


class FilePlan:
    """The shape of each of `files`, by its place. With no files nothing is read, and every shape is the full one.

    A bad file keeps its place and fails when it is loaded, so that the order does not depend on which files are bad.
    """

    def __init__(self, files: Sequence[Item], kind: Kind, settings: ClipSettings, rules: ClipRules) -> None:
        self.settings = settings
        self._buckets = Buckets(settings.buckets or [settings.full], settings.full, rules)
        self._names = [item.name for item in files]
        self.headers = read_headers(files, kind, self._buckets.most_frames * settings.stride) if files else []
        #: Why a file cannot be used, by its place.
        self.problems: dict[int, str] = {}
        self.cut_off_notes: list[str] = []
        shapes = [self._assign(place, header) for place, header in enumerate(self.headers)]
        any_shape = next(filter(None, shapes), settings.full)
        self.shapes = [shape or any_shape for shape in shapes]

    def _assign(self, place: int, header: Header) -> ClipShape | None:
        name = self._names[place]
        if header.problem is not None:
            self.problems[place] = header.problem
            return None
        _, stride, fps, _ = self.settings
        frames = header.clip_frames(stride, fps)
        shape = self._buckets.shape_for(frames, header.height, header.width)
        if shape is None:
            self.problems[place] = too_short_note(name, frames, self._buckets.least_frames, stride, fps)
        elif header.stated_duration is not None:
            self.cut_off_notes.append(cut_off_note(name, header.last_time, header.stated_duration))
        return shape

    def shape_of(self, place: int) -> ClipShape:
        """Raises `BadFileError` for a file that cannot be used."""
        if place in self.problems:
            raise BadFileError(self.problems[place], self._names[place])
        return self.shapes[place] if self.shapes else self.settings.full
