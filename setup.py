"""Ships `configs/` inside the package, as `pimm/configs/`. Everything else is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

code = find_namespace_packages(include=["pimm", "pimm.*"], exclude=["*.__pycache__"])
configs = [f"pimm.configs.{name}" for name in find_namespace_packages("configs", exclude=["*__pycache__"])]
setup(
    packages=[*code, "pimm.configs", *configs],
    package_dir={"pimm": "pimm", "pimm.configs": "configs"},
    package_data={"": ["*.jsonl", "*.png", "*.html", "*.css", "*.js", "*.txt", "py.typed"]},
)
