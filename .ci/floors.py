"""The floor of each dependency and extra, which is the lowest version that pyproject.toml allows.

`floors.py pins` prints them for pip. `floors.py check` fails unless they are what is installed.
The linters are left out unless `--linters` asks for them alone, since they need a newer rich than scalegnn does.
The tools that build the manual count as linters.
"""

import argparse
import sys
from importlib import metadata
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.version import Version


def floors(pyproject: str, *, linters: bool) -> dict[str, Version]:
    project = tomllib.loads(pyproject)["project"]
    extras = project["optional-dependencies"]
    lint = extras.pop("lint") + extras.pop("docs", [])
    groups = [lint] if linters else [project["dependencies"], *extras.values()]
    found = {}
    for group in groups:
        for requirement in map(Requirement, group):
            if requirement.name == project["name"] or (requirement.marker and not requirement.marker.evaluate()):
                continue
            bounds = [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="]
            if len(bounds) != 1:
                sys.exit(f"Give {requirement.name} one lowest version in pyproject.toml, with >=.")
            if found.setdefault(requirement.name, bounds[0]) != bounds[0]:
                sys.exit(f"{requirement.name} has two different lowest versions in pyproject.toml.")
    return found


def mismatches(wanted: dict[str, Version]) -> list[str]:
    found = []
    for name, floor in wanted.items():
        try:
            installed = Version(metadata.version(name))
        except metadata.PackageNotFoundError:
            found.append(f"{name} is not installed.")
            continue
        if Version(installed.public) != floor:  # `public` drops the name of a build, such as +cpu
            found.append(f"{name} is at {installed}, but its floor is {floor}.")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["pins", "check"])
    parser.add_argument("--linters", action="store_true")
    arguments = parser.parse_args()
    wanted = floors(Path("pyproject.toml").read_text(), linters=arguments.linters)
    if arguments.command == "pins":
        print("\n".join(f"{name}=={floor}" for name, floor in wanted.items()))
    elif wrong := mismatches(wanted):
        sys.exit("\n".join(wrong))
    else:
        print(f"All {len(wanted)} packages are at their floors.")
