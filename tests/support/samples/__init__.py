"""Arguments for every op. The gradient checks and the kernel tests are made from these."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
