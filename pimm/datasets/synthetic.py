"""Small datasets for the examples, written as the files that real datasets have."""

from pimm.tasks.diffusion.data.synthetic import write_coloured_squares, write_moving_squares
from pimm.tasks.points.data.synthetic import ROOM_CLASSES, write_room_scans, write_rooms

__all__ = ["ROOM_CLASSES", "write_coloured_squares", "write_moving_squares", "write_room_scans", "write_rooms"]
