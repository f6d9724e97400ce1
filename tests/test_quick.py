"""The quick tier keeps up with the code."""

from pathlib import Path

from tests.quick import ENTRIES, QUICK

ROOT = Path(__file__).parents[1]


def test_every_package_has_quick_tests():
    packages = {path.parent.name for path in ROOT.glob("scalegnn/*/__init__.py")}
    assert {package for package, entries in QUICK.items() if entries} == packages


def test_every_entry_names_a_test():
    for entry in ENTRIES:
        file, _, test = entry.partition("::")
        assert (f"\ndef {test}(" if test else "\ndef test_") in (ROOT / file).read_text(encoding="utf-8"), entry


def test_entries_get_the_marker(request):
    assert request.node.get_closest_marker("quick")
