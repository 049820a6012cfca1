"""Every `Patch`. The modules that declare them import none of the packages that they patch."""

from importlib import import_module
from pathlib import Path

import crosscard
from crosscard.integrations import patching


def every_patch():
    root = Path(crosscard.__file__).parents[1]
    for path in sorted(root.glob("crosscard/integrations/**/*.py")):
        if " = Patch(" in path.read_text():
            import_module(".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
    return dict(patching.PATCHES)
