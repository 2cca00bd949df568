"""`pimm predict` for clouds: writes each file again with its classes, and keeps the tree of each folder."""

import argparse
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple, Protocol

import numpy as np

from pimm.tasks.points.classified import Classified
from pimm.tasks.points.data.fields import Fields, find_field, locate
from pimm.tasks.points.data.formats import FORMATS, CloudFile, format_of, open_cloud, reading
from pimm.tasks.points.data.listing import list_folder
from pimm.tasks.points.data.scan import Scan
from pimm.tasks.points.data.units import DEGREES, METRES_PER_UNIT
from pimm.tasks.points.drawing import class_legend, draw_from_above, with_legend
from pimm.utils import comm
from pimm.utils.errors import ConfigError, StorageError
from pimm.utils.fs import AnyPath, file_size
from pimm.utils.fs.outputs import OutputFolder
from pimm.utils.logger import printable, show
from pimm.writers import media

logger = logging.getLogger("pimm")

_PREVIEW_SIDE = 800
_PREVIEW_POINTS = 1_000_000
_MOST_SHARES_SHOWN = 8


class Classifier(Protocol):
    names: list[str] | None
    codes: dict[int, int]

    def read(self, file: CloudFile, fields: Fields, unit: str | None) -> Scan: ...

    def classify(self, scan: Scan, name: str, tile_points: int | None) -> Classified: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("point clouds")
    group.add_argument(
        "--field", default="prediction", metavar="NAME", help="the field to write, such as classification (%(default)s)"
    )
    group.add_argument("--keep", type=int, nargs="+", default=[], metavar="CODE", help="codes to leave as they are")
    group.add_argument("--color", action="store_true", help="also replace the points' colours by their classes'")
    group.add_argument("--preview", action="store_true", help="also draw each scan from above, as NAME.png")
    group.add_argument("--tile-points", type=int, metavar="N", help="the most points in a tile (default: the run's)")
    group.add_argument(
        "--fields", nargs="+", default=[], metavar="KEY=FIELD", help="where the files keep a feature, as in color=r,g,b"
    )
    group.add_argument(
        "--unit", choices=[*METRES_PER_UNIT, DEGREES], help="the files' unit, where they state none or a wrong one"
    )


@dataclass(frozen=True)
class Options:
    field: str
    keep: Sequence[int]
    color: bool
    preview: bool
    tile_points: int | None
    fields: Fields
    unit: str | None

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Options":
        if args.tile_points is not None and args.tile_points < 1:
            raise ConfigError(f"--tile-points {args.tile_points} must be at least 1.")
        if args.field.lower() in ("x", "y", "z", "coord", "confidence", "instance") or not args.field.strip():
            raise ConfigError(f"--field {args.field!r} is needed for something else. Name another, or classification.")
        fields = {}
        for word in args.fields:
            key, equals, names = word.partition("=")
            if not equals:
                raise ConfigError(f"--fields {word} must be KEY=FIELD, as in strength=reflectance.")
            fields[key] = names.split(",")
        return cls(args.field, args.keep, args.color, args.preview, args.tile_points, fields, args.unit)


class _Job(NamedTuple):
    source: AnyPath
    #: The copy's path from the output folder.
    name: str

    @property
    def preview_name(self) -> str:
        return f"{self.name}.png"


def deliver(classifier: Classifier, inputs: Sequence[AnyPath], output: OutputFolder, options: Options) -> int:
    """Write every file that is not finished yet, and return the exit status. All ranks call this together."""
    shares = comm.on_main(_plan, inputs, output, options)
    jobs = shares[comm.get_rank()]
    failures = []
    for done, job in enumerate(jobs, 1):
        try:
            outcome = _deliver_file(classifier, job, output, options)
        except StorageError:
            raise  # It says nothing about the file, and the others would fail alike.
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
            failures.append(f"{job.source}: {reason}" if str(job.source) not in reason else reason)
            outcome = f"Could not classify {job.source}"
            logger.debug(outcome, exc_info=True)
        show(printable(f"[{done}/{len(jobs)}] {outcome}"))

    failures = [failure for part in comm.all_gather(failures) for failure in part]
    if failures and comm.is_main_process():
        heading = f"pimm: {len(failures)} of {sum(map(len, shares))} files could not be classified:"
        show("\n  ".join(map(printable, [heading, *failures])), is_warning=True)
    return 2 if failures else 0


def _plan(inputs: Sequence[AnyPath], output: OutputFolder, options: Options) -> list[list[_Job]]:
    """Each rank's files. Whatever stands in the way of one is refused before any work."""
    jobs = list(dict.fromkeys(job for path in inputs for job in _jobs_of(path)))
    if twice := [name for name, count in Counter(job.name for job in jobs).items() if count > 1]:
        raise ConfigError(f"Several files are named {twice[0]!r}, and would replace each other in {output.folder}.")
    waiting = [job for job in jobs if _is_waiting(job, output, options)]
    if len(waiting) < len(jobs):
        show(f"{len(jobs) - len(waiting)} of {len(jobs)} files are finished already, and are skipped.")
    return _shared_out(waiting)


def _is_waiting(job: _Job, output: OutputFolder, options: Options) -> bool:
    """Whether an output of `job` is yet to be written. Raises if another file is in its way."""
    names = [job.name, job.preview_name] if options.preview else [job.name]
    for name in names:
        output.check(name, job.source)
    return not all(output.is_finished(name, job.source) for name in names)


def _shared_out(jobs: list[_Job]) -> list[list[_Job]]:
    """Each rank's jobs. The largest file that is left goes to the rank with the fewest bytes."""
    shares: list[list[_Job]] = [[] for _ in range(comm.get_world_size())]
    loads = [0] * len(shares)
    for job in sorted(jobs, key=lambda job: -file_size(job.source)):
        rank = loads.index(min(loads))
        shares[rank].append(job)
        loads[rank] += file_size(job.source) + 1
    return [sorted(share, key=lambda job: job.name) for share in shares]


def _jobs_of(path: AnyPath) -> list[_Job]:
    if path.is_file():
        return [_Job(path, format_of(path).copy_name(path.name))]
    if not path.is_dir():
        raise ConfigError(f"{path} is not a file or a folder.")
    listing = list_folder(path)
    if not listing.clouds:
        raise ConfigError(f"No file in {path} ends in {', '.join(FORMATS)}.")
    if listing.others:
        show(printable(f"{path}: {listing.describe_others()}"))
    return [
        _Job(file, str(PurePosixPath(name).with_name(format_of(file).copy_name(file.name))))
        for name, file in listing.clouds.items()
    ]


def _deliver_file(classifier: Classifier, job: _Job, output: OutputFolder, options: Options) -> str:
    """Returns the line that reports it."""
    file = open_cloud(job.source)
    field = find_field(file, options.field) or options.field
    _check_codes_fit(file, field, classifier.codes)
    earlier = _earlier_codes(file, field, options)
    scan = classifier.read(file, options.fields, options.unit)
    result = classifier.classify(scan, job.source.name, options.tile_points)

    columns = result.columns(field)
    is_kept = np.zeros(len(result.classes), dtype=bool)
    if earlier is not None:
        is_kept = np.isin(earlier, options.keep)
    if options.field != "prediction":
        # Noise under the ground must not become ground in the deliverable, so what the model has not seen stays.
        is_kept |= result.confidence == 0
    columns[field][is_kept] = 0 if earlier is None else earlier[is_kept]
    columns["confidence"][is_kept] = 0
    if file.largest_code(field) is not None:
        columns[field] = columns[field].clip(min=0)  # For LAS, 0 is "never classified".

    if options.preview:
        with output.writing(job.preview_name, job.source) as partial:
            partial.write_bytes(media.png(_preview(scan, result, classifier.names, job.source.name)))
    notes = [*scan.notes, *(f"its field {name} replaced" for name in columns if name != field and name in file.names)]
    if "instance" in columns:
        notes.insert(0, f"{columns['instance'].max(initial=0):,} objects")
    del scan  # The copy is written without it in memory.
    with output.writing(job.name, job.source) as partial:
        file.write(partial, columns, result.colors() if options.color else None)
    summary = "; ".join(filter(None, [_shares(result.classes, classifier.names), *notes]))
    return f"Wrote {output.folder / job.name}: {len(result.classes):,} points" + (f" ({summary})" if summary else "")


def _check_codes_fit(file: CloudFile, field: str, codes: Mapping[int, int]) -> None:
    largest = file.largest_code(field)
    if largest is not None and (outside := [code for code in codes.values() if not 0 <= code <= largest]):
        raise ConfigError(
            f"The field {field} of {file.path} holds codes from 0 to {largest}, and the model has the code "
            f"{outside[0]}. Write another --field, or convert the file to point format 6 or later."
        )


def _earlier_codes(file: CloudFile, field: str, options: Options) -> np.ndarray | None:
    """The codes that `field` has now or, for a new field, the file's labels. None if they are not needed or absent."""
    if options.field == "prediction" and not options.keep:
        return None
    name: str | None = field
    if options.field == "prediction" or field not in file.names:
        found = locate(file, {"segment": options.fields["segment"]} if "segment" in options.fields else {})
        name = found["segment"][0] if "segment" in found else None
    if name is None:
        return None
    with reading(file.path):
        return np.nan_to_num(file.read(name), nan=-1).reshape(-1).astype(np.int32)


def _shares(classes: np.ndarray, names: Sequence[str] | None) -> str:
    counts = np.bincount(classes[classes >= 0])
    commonest = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MOST_SHARES_SHOWN)]
    return ", ".join(f"{names[label] if names else label} {counts[label] / len(classes):.1%}" for label in commonest)


def _preview(scan: Scan, result: Classified, names: Sequence[str] | None, title: str) -> np.ndarray:
    rows = scan.rows[:: len(scan.rows) // _PREVIEW_POINTS + 1]
    picture = np.full((_PREVIEW_SIDE, _PREVIEW_SIDE, 3), 255, np.uint8)
    if len(rows):
        picture = draw_from_above(scan.cloud["coord"][rows], result.colors()[rows], _PREVIEW_SIDE)
    if result.instance is not None:
        return with_legend(picture, [], f"{title}: {result.instance.max(initial=0):,} instances")
    return with_legend(picture, class_legend(result.classes, names), title)
