"""Rules for the user's own modules: those that are absent, and names that they lack."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from firstfault.launch.commands.options import word_set
from firstfault.launch.inputs import source_from
from firstfault.launch.job import JobSpec
from firstfault.launch.project import Project, names_in
from firstfault.launch.python.libraries import package
from firstfault.launch.python.modules import Import, LocalModules, Unresolved, names_bound_in
from firstfault.launch.rules.files import hint
from firstfault.launch.rules.problem import LintProblem, Problems, closest_name, error
from firstfault.launch.text import Span, span_of

# What a build writes: `_C`, `_version`, `messages_pb2`, `fused_kernels_cuda`.
_BUILT = re.compile(r"^_|version|_pb2|cuda|cpp|cython|_ext\b|_op\b|^lib|^git_|build")
# Installed packages whose names are close to those that people give their own files.
_COMMON_PACKAGES = word_set("tokenizers evaluate diffusers optimum loguru configargparse trainer")


def started_module(job: JobSpec) -> Problems:
    """Find a module after `-m` that its package lacks, or that is written as a path."""
    launch = job.launch
    if not launch.script or not launch.is_module or not job.surroundings.project:
        return
    word = launch.script_words[0]
    parent, _, name = launch.script.rpartition(".")
    folders = (each.joinpath(*parent.split(".")) for each in job.folders if parent)
    folder = next((each for each in folders if _is_package(each, name)), None)
    if launch.script.endswith(".py") and not job.script and (not folder or "/" in launch.script):
        right = launch.script.removesuffix(".py").removeprefix("./").replace("/", ".")
        yield error("module-not-found/path-as-module", word.span, suggest=right, module=word.text)
    elif folder and name not in map(package, names_in(folder)):
        yield _absent_module(word.span, launch.script, name, folder)


def module_as_script(job: JobSpec) -> Problems:
    """Find a module's dotted name that is started without `-m`."""
    launch = job.launch
    name = "" if launch.is_module or "no_python" in launch.options else launch.script or ""
    if not re.fullmatch(r"\w+(?:\.\w+)+", name) or name.endswith(".py") or launch.options.unknown:
        return
    folders = job.folders if launch.options.complete else ()
    is_module = any(os.path.lexists(each / f"{name.replace('.', '/')}.py") for each in folders)
    if is_module and not any(os.path.lexists(each / name) for each in folders):
        yield error("script-not-found/module", launch.script_words[0].span, module=name)


def _is_package(folder: Path, module: str) -> bool:
    """Whether `module` is looked for there. A bare folder may share its name with a package."""
    names = names_in(folder)
    return "__init__.py" in names or bool(closest_name(f"{module}.py", names, 0.85))


def _absent_module(span: Span | None, module: str, name: str, folder: Path) -> LintProblem:
    meant = closest_name(name, map(package, names_in(folder)), 0.75)
    values = {"module": module, "name": name, "folder": folder, "hint": hint(meant)}
    return error("module-not-found/absent", span, **values)


def imports(job: JobSpec) -> Problems:
    """Find imports of modules and names that the user's own packages lack."""
    modules, project = job.modules, job.surroundings.project
    if not modules or not project or not job.script:
        return
    # A file that stands in a package's place breaks every import of it. The first shows that.
    hiding = {each.place: each for each in reversed(modules.unresolved) if each.needs_package}
    for unresolved in (*modules.unresolved, *_absent_functions(job, modules)):
        statement, name, place, source, needs_package = unresolved
        is_repeat = hiding.get(place, unresolved) is not unresolved
        if is_repeat or _may_resolve_elsewhere(unresolved, job, project):
            continue
        if needs_package:
            values = {"module": statement.module, "file": str(place)}
            yield error("module-not-found/not-a-package", statement.span, **values)
        elif source:
            meant = closest_name(name, names_bound_in(source) or (), 0.6)
            values = {"name": name, "file": source.name, "hint": hint(meant)}
            yield error("import-failed/no-such-name", statement.span, **values)
        else:
            whole = statement.module
            module = whole if name in whole.split(".") else f"{whole.rstrip('.')}.{name}"
            yield _absent_module(statement.span, module, name, place)
    for statement in modules.foreign:
        yield from _foreign_import(statement, job, project)


def _absent_functions(job: JobSpec, modules: LocalModules) -> Iterator[Unresolved]:
    """Each `module.function()` that surely runs, of a module that defines no such name."""
    for call in job.calls:
        module, _, name = call.name.rpartition(".")
        is_plain = call.receiver and call.is_imported and call.surely_runs and "." not in module
        source = modules.source_of(module) if is_plain else None
        bound = (
            names_bound_in(source) if source and not source.name.endswith("__init__.py") else None
        )
        if (
            source
            and call.span
            and bound is not None
            and name not in bound
            and f".{name} =" not in job.code
        ):
            yield Unresolved(
                Import(module, (name,), call.span, True), name, Path(source.name), source
            )


def _may_resolve_elsewhere(unresolved: Unresolved, job: JobSpec, project: Project) -> bool:
    """Whether a build may add what is missing, or Python may find another package of that name."""
    statement, name, place, source, _ = unresolved
    is_package = not source or place.name == "__init__.py"
    folder = place.parent if source else place
    if is_package and (_BUILT.search(name) or project.is_left_out(folder / f"{name}.py")):
        return True
    if name.startswith("__") or any(Path(path).stem == name for path in job.written):
        return True
    if not source and not any(each.endswith(".py") for each in names_in(folder)):
        return True  # a submodule of git that is not checked out
    top = package(statement.module)
    home = job.modules.homes.get(top) if job.modules else None
    if not home or not job.script:
        return False
    is_bare = "__init__.py" not in names_in(home / top) and os.path.isdir(home / top)  # noqa: PTH112
    is_beside = home.absolute() == Path(job.script.source.name).parent.absolute()
    if is_beside and not is_bare and "sys.path.insert" not in job.code:
        return False
    is_shared = is_bare and not source and not _is_package(folder, name)
    if is_shared and statement.names and name not in statement.names:
        files = (folder / each for each in names_in(folder) if each.endswith(".py"))
        is_shared = not any(_defines(file, set(statement.names), top) for file in files)
    return is_shared or len(project.named(top) + project.named(f"{top}.py")) > 1


def _foreign_import(statement: Import, job: JobSpec, project: Project) -> Problems:
    """Find a relative import in a script, or an import of a module that was renamed or moved."""
    name, own = statement.module, Path(statement.span.source.name)
    if name.startswith("."):
        if job.launch.script and not job.launch.is_module and "__package__" not in job.code:
            yield error("import-failed/relative", statement.span, job.launch.script_words[0].span)
        return
    used = set(statement.names or re.findall(rf"(?<![\w.]){re.escape(name)}\.(\w+)\(", job.code))
    has_own_path = "sys.path" in job.code or span_of(job.launch.environment.get("PYTHONPATH"))
    if not used or "." in name or has_own_path or name in _COMMON_PACKAGES:
        return
    # Any name may be an installed package's, so another file must define all that is used of it.
    beside = [own.with_name(each) for each in names_in(own.parent) if each != own.name]
    renamed = [each for each in beside if each.suffix == ".py" and closest_name(name, [each.stem])]
    moved = (
        []
        if job.surroundings.has_unseen_variables or job.launch.variable("PYTHONPATH")
        else project.named(f"{name}.py")
    )
    for file in (*renamed, *moved):
        if _defines(file, used, name):
            meant = os.path.relpath(file, own.parent)
            is_wrong = file in renamed or not meant.startswith("..")
            values = {"module": name, "name": name, "folder": own.parent, "hint": hint(meant)}
            yield error("module-not-found/absent", statement.span, certain=is_wrong, **values)
            return


def _defines(file: Path, names: set[str], module: str) -> bool:
    """Whether the file defines these names, and does not take them from `module`."""
    try:
        text = file.read_text(errors="replace")
    except OSError:
        return False
    if re.search(rf"(?m)^\s*(?:from|import) {module}\b", text):
        return False
    return names <= (names_bound_in(source_from(file.name, text)) or set())


RULES = (started_module, module_as_script, imports)
