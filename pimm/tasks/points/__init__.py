"""Point clouds: segmentation and classification, from raw scans to classified files."""

from pimm.utils.discovery import import_package

import_package(__name__)
