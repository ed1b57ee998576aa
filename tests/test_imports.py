"""Imports run one way, as docs/architecture.md says."""

import ast
from graphlib import TopologicalSorter

import pytest
from launching import ROOT

# From the top. A part may import those of later layers, and no other of its own.
LAYERS = [
    {"__main__"},
    {"cli", "api"},
    {"hydra_app"},
    {"hydra_job"},
    {"hydra_compose", "hydra_hooks"},
    {"hydra_errors", "overrides"},
    {"commands"},
    {"build", "exporting", "inspecting", "reports"},
    {"defaults", "resume", "sources"},
    {"config"},
    {"training"},
    {"runs", "tasks"},
    {"data", "models", "optim"},
    {"keys", "memory", "own_code"},
    {"distributed", "tensors"},
    {"process"},
    {"errors", "help", "installed", "seeding", "settings", "spreadsheets", "terminal"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
# What a part does without, though it lies below.
NEVER = {"tasks": {"optim"}}

# The package's own `__init__` loads its names on first use, so importing it imports nothing.
FILES = {
    ".".join(file.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "src/samestep").rglob("*.py")
    if file != ROOT / "src/samestep/__init__.py"
}


def imports_of(file):
    """The dotted names, also those inside functions and those that only annotations need."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {module: set(imports_of(file)) for module, file in FILES.items()}


def part_of(module):
    return module.split(".")[1]


def imported_by(part):
    return {name for module in FILES if part_of(module) == part for name in IMPORTS[module]}


def test_every_package_and_top_level_module_has_a_layer():
    assert set(map(part_of, FILES)) == DEPTH.keys()


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_a_part_imports_only_those_below_it(part):
    others = set(map(part_of, imported_by(part) & FILES.keys())) - {part}
    assert not {other for other in others if DEPTH[other] <= DEPTH[part]}
    assert not others & NEVER.get(part, set())


def test_no_modules_import_each_other_in_a_cycle():
    TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("part", sorted(p for p in DEPTH if DEPTH[p] >= DEPTH["commands"]))
def test_only_the_top_layers_know_hydra(part):
    assert not {name for name in imported_by(part) if name.split(".")[0] in ("hydra", "omegaconf")}
