"""Image and video diffusion models."""

from pimm.utils.discovery import import_package

import_package(__name__)
