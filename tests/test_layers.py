"""Imports point one way, as docs/architecture.md draws it."""

import ast

import pytest
from harness import ROOT

PACKAGE = ROOT / "fairseq_wumbr"
# A folder imports only from the rows before its own.
ROWS = [
    {"core"},
    {"formats", "utilities", "decoding", "posterior"},
    {"mbr", "published"},
    {"evaluation"},
    {"tuning", "report", "explanation"},
    {"plugin"},
    {"cli"},
]
FOLDERS = sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def imports(folder):
    """Each file's name with each module that it imports, inside functions too."""
    for path in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_lower_rows(folder):
    (row,) = (number for number, folders in enumerate(ROWS) if folder in folders)
    allowed = {folder}.union(*ROWS[:row])
    for file, module in imports(folder):
        top, *rest = module.split(".")
        if top == "fairseq_wumbr":
            assert rest and rest[0] in allowed, f"{folder}/{file} imports {module}"
        elif top in ("fairseq", "fairseq_cli"):
            assert folder == "plugin", f"{folder}/{file} imports {module}"
