"""tests/package mirrors hvdbind, so that a reader finds the tests of a file by its name."""

from harness.programs import TESTS


def test_every_file_is_named_after_the_module_that_it_tests():
    files = list((TESTS / "package").rglob("test_*.py"))
    assert files
    for file in files:
        folder = TESTS.parent / "hvdbind" / file.parent.relative_to(TESTS / "package")
        names = [f"test_{module.stem.lstrip('_')}_" for module in folder.glob("*.py*")]
        assert f"{file.stem}_".startswith(tuple(names)), f"{folder} has no module for {file.name}"
