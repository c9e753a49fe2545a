"""Imports point one way, as docs/design.md says."""

import ast
from pathlib import Path

import pytest

import fastdet

PACKAGE = Path(__file__).parents[1] / "fastdet"
# What each layer may import, besides itself and all that those may.
BELOW = {
    "__main__": ["cli"],
    "cli": ["engine"],
    "engine": ["models", "data"],
    "models": ["losses"],
    "data": ["losses"],
    "__init__": ["integrations"],
    "integrations": ["losses"],
    "demo": ["scenes", "__init__"],
    "scenes": ["reference"],
    "losses": ["ops"],
    "ops": ["reference", "backends"],
    "reference": ["contract"],
    "backends": ["_C"],
}


def allowed(layer):
    return {layer}.union(*map(allowed, BELOW.get(layer, ())))


def layer_of(name):
    """`fastdet.nms` is of the layer that defines it."""
    return getattr(getattr(fastdet, name, None), "__module__", f"fastdet.{name}").split(".")[1]


def imported_layers(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            assert not getattr(node, "level", 0), "a relative import would hide its layer"
            paths = (f"{prefix}{alias.name}.__init__".split(".") for alias in node.names)
            yield from (layer_of(path[1]) for path in paths if path[0] == "fastdet")


@pytest.mark.parametrize(
    "layer", sorted({path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")})
)
def test_a_layer_imports_only_those_below_it(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    found = {(path.name, other) for path in files for other in imported_layers(path.read_text("utf-8"))}
    assert {pair for pair in found if pair[1] not in allowed(layer)} == set()


def test_every_way_to_import_is_seen():
    source = (
        "import fastdet.cli, torch\nfrom fastdet import nms, data\ndef f():\n    from fastdet.engine.files import x"
    )
    assert set(imported_layers(source)) == {"cli", "ops", "data", "engine"}
