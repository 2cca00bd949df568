"""Videos and images with captions.

`items.py` finds them in folders, lists (`listings.py`) and tar shards, `clips.py` decodes a clip, `files.py` has the
datasets, and `encodings.py` caches what a model's frozen encoders make of them.
"""

from pimm.datasets.video.files import ImageFiles, PromptVideoItemDataset, VideoFiles

__all__ = ["ImageFiles", "PromptVideoItemDataset", "VideoFiles"]
