"""Loads, overrides, checks and writes configs.

The names below load on first use, so that the command line can parse its flags without importing mmengine.
"""

from pimm.utils.lazy import lazy_names

_HOMES = {
    "Config": "pimm.config.config",
    "ConfigDict": "pimm.config.config",
    "load_config": "pimm.config.load",
    "make_config": "pimm.config.load",
    "add_import_dir": "pimm.config.imports",
    "dump_config": "pimm.config.dump",
    "Unwritten": "pimm.config.dump",
    "default_hooks": "pimm.config.runtime",
    "has_gpu": "pimm.config.hardware",
    "has_bfloat16": "pimm.config.hardware",
}
__all__ = list(_HOMES)

__getattr__ = lazy_names(__name__, **_HOMES)
