"""The scripts use only the public API: the names that the user docs import, or that a package exports."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(ROOT.glob("scripts/*.py"))
DOC_PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PATCHING_NAMES = {"mock", "monkeypatch", "patch", "setattr", "delattr"}


def is_documented(module_name, name):
    """Return whether a page imports the name from that module, or shows its dotted path."""
    path = re.escape(module_name.removeprefix("mada").removeprefix(".") + f".{name}")
    pattern = rf"from {re.escape(module_name)} import [\w, ]*\b{name}\b|`(mada\.?)?{path}\b"
    return any(re.search(pattern, page.read_text("utf-8")) for page in DOC_PAGES)


def is_public(module_name, name):
    module = import_module(module_name)
    is_exported = hasattr(module, "__path__") and name in getattr(module, "__all__", ())
    if module_name == "mada":  # Its subpackages become attributes once any test has imported them.
        return is_exported
    return hasattr(module, name) and (is_exported or is_documented(module_name, name))


def is_mada_module(module_name):
    return module_name.partition(".")[0] == "mada"


def find_private_names(source):
    """Return the dotted paths of the names that ``source`` takes from mada and that are not public."""
    references, private_names = [], []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=str(module_name), names=aliases) if is_mada_module(module_name):
                references += [(module_name, alias.name) for alias in aliases]
            case ast.Attribute(value=ast.Name(id="mada"), attr=name):
                references.append(("mada", name))
            case ast.Import(names=aliases):  # Only `import mada` keeps every later use visible to this check.
                private_names += [
                    alias.name
                    for alias in aliases
                    if is_mada_module(alias.name) and (alias.name != "mada" or alias.asname)
                ]
    return private_names + [".".join(reference) for reference in references if not is_public(*reference)]


def find_patches(source):
    """Return the lines of ``source`` that use a patching tool, or assign to an imported name's attribute."""
    nodes = list(ast.walk(ast.parse(source)))
    imported_names = {
        (node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)
    }
    line_numbers = set()
    for node in nodes:
        match node:
            case ast.Name(id=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                is_patch = bool(PATCHING_NAMES & set(name.split(".")))
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                is_patch = ast.unparse(node).partition(".")[0] in imported_names
            case _:
                is_patch = False
        if is_patch:
            line_numbers.add(node.lineno)
    return sorted(line_numbers)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_script_imports_only_public_names(script):
    assert find_private_names(script.read_text("utf-8")) == []


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_script_patches_nothing(script):
    assert find_patches(script.read_text("utf-8")) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import mada; mada.fit", []),
        ("from mada.transport import relaxed_ot", []),
        ("from mada.evaluation.imd import least_beta", []),
        ("from mada.transport.highs import TOLERANCE", ["mada.transport.highs.TOLERANCE"]),
        ("from mada.transport import highs", ["mada.transport.highs"]),
        ("from mada.transport import missing", ["mada.transport.missing"]),
        ("import mada; mada.transport.highs", ["mada.transport"]),
        ("import mada.transport.highs", ["mada.transport.highs"]),
    ],
)
def test_find_private_names_separates_public_from_private(source, expected):
    assert find_private_names(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        "from unittest.mock import MagicMock",
        "from unittest import mock",
        "import mada; mada.fit = None",
        "from mada import Predictor; setattr(Predictor, 'predict', None)",
    ],
)
def test_find_patches_detects_a_patch(source):
    assert find_patches(source) == [1]
