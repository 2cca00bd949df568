"""A base for configs that extend the default hooks: `hooks = [*_base_.hooks, dict(type="MyHook")]`.

Every runtime key has its default without this file. `pimm config` prints them.
"""

from pimm.config import default_hooks

hooks = default_hooks()
