"""Keep the script from other hosts and from the scheduler, and record how it fails."""

from __future__ import annotations

import os
import sys

from .events import PACKAGES, SETTINGS, callers, is_installed, is_noted, note, record, stack, stop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, NoReturn

_WEB_PORTS = (80, 443)
_DATAGRAM = 2
_SHELL_SIGNS = str.maketrans({**dict.fromkeys(";&|()`", "\n"), "'": " ", '"': " "})
# Their arguments may name a launcher or a script, which they do not start.
_NOT_STARTING = ("cp", "mv", "cat", "ls", "chmod", "which", "grep", "echo", "git", "pip", "tar")


def install() -> None:
    record("started")
    signals = __import__("_signal")
    signals.signal(SETTINGS["signal"], lambda *_: stop("timeout", ""))
    sys.addaudithook(_audit)
    __import__("faulthandler").enable()
    leave = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        # Hydra, click and many scripts print an exception themselves, and then exit.
        if (error := sys.exc_info()[1]) is not None:
            _record_exception("handled", error)
        record("exit", "", stack())
        leave(status)

    sys.exit = exit


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        _HANDLERS[event](*arguments)


def _record_exception(kind: str, error: BaseException | None) -> None:
    """Record its traceback, which the script may not print, and each link of its chain."""
    if error is not None and hasattr(module := __import__("traceback"), "format_exception"):
        record(kind, "".join(module.format_exception(type(error), error, error.__traceback__)))
    seen: list[BaseException] = []
    while error is not None and not any(error is each for each in seen):
        frames, step = [], error.__traceback__
        while step:
            code = step.tb_frame.f_code
            frames.append((code.co_filename, step.tb_lineno or 0, code.co_name))
            step = step.tb_next
        record("link", f"{type(error).__name__}: {error}"[:4000], frames)
        seen.append(error)
        error = error.__cause__ or error.__context__


def _on_excepthook(hook: object, kind: object, error: BaseException, trace: object) -> None:
    if not callers():  # native code also prints errors through the hook, and then goes on
        _record_exception("uncaught", error)


def _on_lookup(host: object, port: object = None, *_: object) -> None:
    """Stop at the name of one of the launch's hosts, as a connection shows only an address."""
    name = os.fsdecode(host).lower() if isinstance(host, (str, bytes)) else ""
    is_ours = name in SETTINGS["hosts"] or name.partition(".")[0] in SETTINGS["hosts"]
    if is_ours and port:
        stop("refused", f"connect to {name}")


def _on_connect(connection: Any, address: object) -> None:
    """Stop at a connection, unless it is to the web or to this machine, and not the launch's."""
    if not (isinstance(address, tuple) and len(address) > 1 and isinstance(address[0], str)):
        return
    host, port = address[:2]
    if port in SETTINGS["ports"]:
        stop("join", "connects to the rendezvous port")
    _on_lookup(host, port)
    is_local = host.startswith("127.") or host in ("localhost", "::1", "0.0.0.0", "")
    proxies = (value for name, value in os.environ.items() if name.lower().endswith("_proxy"))
    is_web = port in _WEB_PORTS or any(f":{port}" in each for each in proxies)
    if not (is_local or is_web):
        stop("refused", f"connect to {host}, port {port}")


def _on_socket_connect(connection: Any, address: object) -> None:
    if connection.type != _DATAGRAM:  # that sends nothing: it is how scripts find their own address
        _on_connect(connection, address)


def _on_command(command: Any, environment: Any = None) -> None:
    """Stop at a program that starts ranks or reaches other hosts, or that we could not guard."""
    parts = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
    text = " ".join(map(os.fsdecode, parts))
    for line in text.translate(_SHELL_SIGNS).splitlines():
        names = [word.rpartition("/")[2] for word in line.split()]
        names = names[2:] if names[1:2] == ["-c"] and names[0].endswith("sh") else names
        if {"nvidia-smi", "rocm-smi"} & {*names} and not _is_library_call():
            note("looked-for-gpus")
        if not names or names[0] in _NOT_STARTING or names[:2] == ["scontrol", "show"]:
            continue
        for name in names:
            if name in SETTINGS["starters"] or name.endswith(SETTINGS["shell_suffixes"]):
                stop("refused", f"run {name}")
            if name.startswith("python"):
                _on_python(text, os.environ if environment is None else environment)
                if os.path.basename(text.split()[0]) == name and not isinstance(command, str):
                    return  # no shell reads the rest
                break


def _on_python(command: str, environment: Any) -> None:
    is_isolated = "PYTHONPATH=" in command or not {"-I", "-E", "-S"}.isdisjoint(command.split())
    is_guarded = PACKAGES in os.fsdecode(environment.get("PYTHONPATH", "")) and not is_isolated
    if not (is_guarded or _is_library_call()):
        stop("refused", "start a Python that the rehearsal could not stop")


def _is_library_call() -> bool:
    """Whether an installed package, and not the user's code, called the standard library."""
    standard = os.path.dirname(os.__file__)
    for frame in callers():
        file = frame.f_code.co_filename
        if "-packages/" in file or not file.startswith((standard, "<frozen")):
            return is_installed(frame)
    return True


def _on_write(path: object, *_: object) -> None:
    if isinstance(path, (str, bytes, os.PathLike)):
        name = os.path.abspath(os.fsdecode(path))
        if "__pycache__" not in name and (
            name.startswith(SETTINGS["folder"] + os.sep) or not _is_library_call()
        ):
            note("wrote", name)


def _on_open(path: object, mode: object, flags: int) -> None:
    if flags & os.O_TRUNC:
        _before_loss("overwrite", path)
    if flags & os.O_CREAT:
        _on_write(path)


def _before_loss(verb: str, path: object, folder: int = -1) -> None:
    """Stop before the user's code destroys a file that was there before the rehearsal."""
    if folder < 0 and isinstance(path, (str, bytes, os.PathLike)):
        name = os.path.abspath(os.fsdecode(path))
        has_content = os.path.isfile(name) and os.path.getsize(name) > 0
        is_data = not name.startswith(("/dev/", "/proc/")) and "__pycache__" not in name
        if has_content and is_data and not is_noted("wrote", name) and not _is_library_call():
            stop("refused", f"{verb} {os.fsdecode(path)}")


def _on_rename(source: object, target: object, _: int, folder: int) -> None:
    _before_loss("overwrite", target, folder)
    _on_write(target)


def _on_mkdir(path: Any, *_: object) -> None:
    if not os.path.exists(path):
        _on_write(path)


def _on_rmtree(path: Any, *_: object) -> None:
    """Stop before the user's code clears a folder, which may hold an earlier run's results."""
    is_temporary = any(frame.f_globals.get("__name__") == "tempfile" for frame in callers())
    if os.path.isdir(path) and not _is_library_call() and not is_temporary:
        stop("refused", f"delete {os.fsdecode(path)}")


_HANDLERS: dict[str, Callable[..., None]] = {
    "sys.excepthook": _on_excepthook,
    "socket.getaddrinfo": _on_lookup,
    "socket.connect": _on_socket_connect,
    "socket.sendto": _on_connect,
    "subprocess.Popen": lambda program, words, folder, variables: _on_command(words, variables),
    "os.system": _on_command,
    "os.exec": lambda program, words, variables: _on_command(words, variables),
    "os.posix_spawn": lambda program, words, variables: _on_command(words, variables),
    "open": _on_open,
    "os.mkdir": _on_mkdir,
    "os.remove": lambda path, folder: _before_loss("delete", path, folder),
    "os.rename": _on_rename,
    "shutil.rmtree": _on_rmtree,
}
