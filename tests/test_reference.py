"""docs/reference.md lists the environment variables and exit statuses that the code has."""

import ast
import re
from pathlib import Path

import firstfault
from firstfault.cli import app, run
from firstfault.model.statuses import ACTION_STATUSES

SOURCE = Path(firstfault.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")
STATUSES, VARIABLES = PAGE.split("## Environment variables")
# The rest of the source only meets variables' names in the logs and scripts that it reads.
USES_THE_ENVIRONMENT = ("catalogue", "check", "cli", "launch/commands", "probe", "run", "triage")
# A text of this shape is taken for a variable wherever it stands, such as in a tuple of names.
FAMILY = re.compile(
    r"(?:FIRSTFAULT|SLURM|PBS|LSB|OMPI|PMIX?|MPI|PALS|NCCL|GLOO|FI|CUDA|TORCH|TORCHELASTIC|PET"
    r"|MASTER|KUBERNETES|ACCELERATE|DS|HF|XDG|SACCT)_\w*"
)


def first_cells(text):
    return " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))


def listed_variables():
    """A prefix such as `NCCL_*` is given as `NCCL_`."""
    return set(re.findall(r"`(\w+)\*?`", first_cells(VARIABLES)))


def is_environment(node):
    name = getattr(node, "attr", None) or getattr(node, "id", None)
    return name in ("environ", "environment", "variables")


def names_in(node):
    """What this node looks up in an environment or sets there, and any text of a known family."""
    match node:
        case ast.Constant(str(text)) if FAMILY.fullmatch(text):
            yield text
        case (
            ast.Subscript(owner, ast.Constant(str(name)))
            | ast.Compare(ast.Constant(str(name)), [ast.In() | ast.NotIn()], [owner])
            | ast.Call(ast.Attribute(owner), [ast.Constant(str(name)), *_])
        ) if is_environment(owner):
            yield name
        case ast.Call(ast.Attribute(_, "getenv" | "variable"), [ast.Constant(str(name)), *_]):
            yield name
        case ast.Call(ast.Attribute(owner, "update")) if is_environment(owner):
            yield from (each.arg for each in node.keywords if each.arg)


def test_every_variable_that_the_code_uses_is_listed():
    files = [path for part in USES_THE_ENVIRONMENT for path in (SOURCE / part).rglob("*.py")]
    # These stand in for the launchers and schedulers, whose variables are not firstfault's.
    imitations = {SOURCE / "check/rehearsal" / name for name in ("launchers.py", "scheduler.py")}
    files = [path for path in files if path not in imitations]
    texts = (path.read_text(encoding="utf-8") for path in files)
    trees = (ast.parse(text) for text in texts if re.search(r'"[A-Z][A-Z_]+"', text))
    used = {name for tree in trees for node in ast.walk(tree) for name in names_in(node)}
    assert {"NO_COLOR", "PYTHON_EXEC", "NCCL_DEBUG_SUBSYS", "PMIX_RANK"} <= used
    assert used - listed_variables() == set()


def test_every_variable_that_is_listed_is_in_the_code():
    code = "\n".join(path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    assert listed_variables() - set(re.findall(r"\w+", code)) == set()


def test_the_statuses_that_are_listed_are_those_of_the_code():
    listed = set(map(int, re.findall(r"\d+", first_cells(STATUSES))))
    wrapper = ast.parse((SOURCE / "run/wrapper.py").read_text(encoding="utf-8"))
    numbers = {node.value for node in ast.walk(wrapper) if isinstance(node, ast.Constant)}
    of_run = {run.CHECK_FAILED, *ACTION_STATUSES.values(), *numbers.intersection(range(100, 128))}
    assert listed == {0, 1, app.USAGE_ERROR, app.INTERRUPTED, app.BROKEN_PIPE, *of_run}
