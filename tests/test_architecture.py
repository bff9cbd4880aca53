"""The rules of docs/architecture.md."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "pico_ray"
LAYERS = (
    *("__main__", "demo", "cli", "__init__", "tuning", "training", "evaluation", "tagger", "ranking", "model"),
    *("data", "formats", "runtime", "config", "vocabulary", "records", "words", "console", "errors"),
)
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


def imports(source, everywhere):
    """The files that a source imports: at its top, or also within functions and for type checking."""
    tree = ast.parse(source)
    for node in ast.walk(tree) if everywhere else tree.body:
        if isinstance(node, ast.Import):
            names = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            names = [[f"{node.module}.{alias.name}", node.module] for alias in node.names]
        else:
            continue
        for candidates in names:
            paths = (name.replace(".", "/").removeprefix("pico_ray/") for name in candidates if "pico_ray." in name)
            files = [file for path in paths for file in (f"{path}.py", f"{path}/__init__.py") if file in SOURCES]
            yield from files[:1]


def layer(file):
    return LAYERS.index(file.partition("/")[0].removesuffix(".py"))


def test_each_layer_imports_only_from_those_below_it():
    pairs = [(file, other) for file, source in SOURCES.items() for other in imports(source, everywhere=True)]
    assert len(pairs) > 300
    assert [(file, other) for file, other in pairs if layer(other) < layer(file)] == []


def test_no_modules_import_each_other():
    graph = {file: set(imports(source, everywhere=False)) - {file} for file, source in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        (r"fsync", {"runtime/files.py"}),
        (r"FileLock\(", {"runtime/output_dir.py", "runtime/tracking.py", "training/cache.py"}),
        (r"hashlib\.sha256", {"runtime/hashing.py", "formats/report/__init__.py"}),
        (r"RunFile\(", {"runtime/output_dir.py"}),
        (r"ufeff|TextIOWrapper|xef.xbb", {"formats/text.py"}),
        (r"pa\.struct\(", {"formats/schema.py"}),
        (r"ray(\.\w+)*\._[a-z]+[. ]", {"runtime/ray_private/core.py", "runtime/ray_private/train.py"}),
        (r"torch\.(_[a-z]|ops)|found_inf|c10d", {"model/torch_private.py"}),
        (r"deepspeed\.ops|zero\.[_a-z]+_", {"training/deepspeed_private.py"}),
    ],
)
def test_each_mechanism_has_its_owner(pattern, owners):
    pattern = rf"(?<!pico_){pattern}"
    assert {file for file, source in SOURCES.items() if re.search(pattern, source)} == owners


def test_the_model_the_loop_and_tagging_do_without_ray_deepspeed_and_mlflow():
    modules = (
        "pico_ray.training.loop, pico_ray.evaluation.scoring, pico_ray.tagger.folder, pico_ray.tagger.batch_tagging"
    )
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "deepspeed", "mlflow"} & set(loaded)
