"""Install the flat checkout as one package, so that names such as `model` stay the user's own.

Building rewrites our imports of each other: `import model` becomes `from layershuffle import model`.
"""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

OURS = "|".join(["extras", *(path.stem for path in Path(__file__).parent.glob("*.py"))])


class BuildAsPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            raise SystemExit("pip install -e is not supported; to edit the code, run the checkout's scripts")
        self.force = True
        super().run()
        package = Path(self.build_lib, "layershuffle")
        (package / "setup.py").unlink(missing_ok=True)
        (package / "__init__.py").write_text('"""from layershuffle import checkpoint, train"""\n')
        for path in package.rglob("*.py"):
            code = path.read_text("utf-8")
            code = re.sub(rf"^( *)from ({OURS})\b(?=[. ])", r"\1from layershuffle.\2", code, flags=re.M)
            code = re.sub(rf"^( *)import ({OURS})\b", r"\1from layershuffle import \2", code, flags=re.M)
            path.write_text(code, "utf-8")


setup(cmdclass={"build_py": BuildAsPackage})
