"""Replace what identifies people, in a report that is to be shared.

Each user, e-mail address and public address gets one stand-in, so the report still shows which
lines speak of the same one. Host names and private addresses stay: a support desk needs them.
"""

from __future__ import annotations

import ipaddress
import re
from collections import defaultdict
from collections.abc import Iterable

from firstfault.privacy import AnyReport, WordFinder, rewrite, texts

_NAME = r"(\w(?:[\w.-]{0,62}\w)?)"
_HOME = r"[/\\](?:[a-z]{0,6}home\w{0,2}|[Uu]sers?|u)[/\\]+(?:(?:\w|\d+|[Uu]sers?)/)?"
# What sites put between the homes and a user's own: a domain, a unit, or a numbered group.
_GROUP = (
    r"(?:[A-Z][A-Z\d_-]+|[\w-]+(?:\.[\w-]+)*\.(?:edu|com|org|net|gov|local|[a-z]{2})"
    r"|[\w-]*(?:\d|lab|group|grp))"
)
# Places where only a user's name stands.
_USERS = (
    _HOME + _NAME,
    r"[A-Z]:[/\\]+Users[/\\]+(\w+(?: \w+){1,3})[/\\]",
    rf"\b(?:(?:SLURM_JOB_|SUDO_|PBS_O_)?(?:USER|USERNAME|LOGNAME)|UserId|[Uu]ser_?(?:name)?)"
    rf"['\"]?(?:=['\"]?|: ['\"]){_NAME}",
    rf"(?:torchinductor_|pytest-of-|[Ll]ogged in as:? |/pi_){_NAME}",
    rf"(?<![\w.@+-]){_NAME}@[\w-]+(?::[~/ ]| [\w~-]+\]|'s password)",
    rf"(?:\bssh |://){_NAME}(?::\S{{0,200}})?@",
)
# Often a user's name, but as often a project's or a data set's: replaced only within a path.
_FOLDERS = (
    rf"{_HOME}{_GROUP}[/\\]{_NAME}(?=/)",
    rf"/[a-z]{{1,6}}home/\w+/{_GROUP}/{_NAME}(?=/)",
    r"/(?=(?P<initial>[a-z])/(?:(?P=initial)[a-z]/)?(?P<name>(?P=initial)[\w.-]{2,62})/)",
    # Not /work/NAME/NAME/, which is a checkout that holds its package.
    rf"(?<![\w.])/(?:\w+/)?(?:\w*scratch\d?|fsx|work\d?)/(?!users?/|pi_)(?:(?:\w|\d+)/)?"
    rf"{_NAME}(?=/)(?!/(?:python/|src/)?\1/)",
    rf"/(?:(?:world|proj)-shared|pi_\w+)/{_NAME}(?=/)",
    rf"\w/{_NAME}(?=/(?:(?:ana|mini)conda\d?|miniforge\d?|\.conda|\.cache|\.local|code)/)",
)
_PATH = re.compile(r"(?<![\w/.])(?:/[\w.-]+){2,}")
# Accounts that identify nobody. To replace `dev` would also spoil /dev/shm.
_NOBODY = re.compile(
    r"(?i)root|users?\d*|ubuntu|ec2-user|admin|runner|jovyan|ray|git|none|nobody|local|shared?"
    r"|data(?:sets?)?|models?|logs?|tmp|cache|checkpoints?|work(?:space|er)?|projects?|home"
    r"|apps?|software|envs?|src|code|bin|dev|lib|opt|run|job|gpu|test|train(?:er)?|main|master"
    r"|node|host|rank|(?:py)?torch|python|cuda|nccl|nvidia|slurm|docker|deepspeed|conda|\d+"
)
# Names that are also words of a report are replaced only where they are a whole folder.
_EVERYDAY = re.compile(r"(?i).{1,2}|will|max|min|mark|may|can|hang|long|ping|link|page|one|are")
_EMAIL = re.compile(r"(?<![\w.+-])(?!git@)[\w.+-]+@(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}\b")
_ADDRESS = re.compile(
    # Four numbers after these words are a package's version.
    r"(?P<version>(?:==|[Vv]ersion:? |\b(?:cu[a-zA-Z]{3,}|nvidia|nccl)[\w-]*[ :=-]+)[\d.]{7,})"
    r"|(?<![\w.])(?P<v4>\d{1,3}(?:\.\d{1,3}){3})(?!\w|\.\d)"
    r"|\bec2-(?P<named>\d{1,3}(?:-\d{1,3}){3})"
    r"|(?<!\w)(?P<v6>[23][0-9a-fA-F]{3}:(?:[0-9a-fA-F]{0,4}:){1,6}(?:[0-9a-fA-F]{1,4})?)(?!\w)"
)


def redact(
    report: AnyReport, users: Iterable[str] = (), neighbours: Iterable[str] = ()
) -> AnyReport:
    """The report with a stand-in for each user name, e-mail address and public address.

    `users` are replaced everywhere, like the names that the report gives away. `neighbours` may be
    users, and may be thousands: they are replaced only in paths.
    """
    is_sure = _user_names(texts(report), users, neighbours)
    names = WordFinder(is_sure)
    versions = set(getattr(getattr(report, "job", None), "versions", {}).values())
    for change in getattr(getattr(report, "comparison", None), "changes", ()):
        versions |= {change.good, change.bad} if change.kind in ("package", "system") else set()
    stand_ins: dict[str, dict[object, int]] = {}

    def stand_in(kind: str, value: object) -> str:
        seen = stand_ins.setdefault(kind, {})
        return f"{kind}-{seen.setdefault(value, len(seen) + 1)}"

    def hide_address(found: re.Match[str]) -> str:
        written = found["v4"] or found["v6"] or (found["named"] or "").replace("-", ".")
        try:
            address = ipaddress.ip_address(written)
        except ValueError:
            return found[0]
        public = address.is_global and not address.is_multicast and written not in versions
        return stand_in("public-ip", address) if public else found[0]

    def hide(text: str) -> str:
        if "@" in text:
            text = _EMAIL.sub(lambda found: stand_in("email", found[0].lower()), text)
        pieces, position = [], 0
        for start, end in names.spans(text):
            name = text[start:end]
            if start >= position and _means_the_user(text, start, end, is_sure[name]):
                pieces += [text[position:start], stand_in("user", name)]
                position = end
        return _ADDRESS.sub(hide_address, "".join([*pieces, text[position:]]))

    return rewrite(report, hide)


def _user_names(
    everything: list[str], users: Iterable[str], neighbours: Iterable[str]
) -> dict[str, bool]:
    """Each name, and whether it is surely a user's."""
    paths = {path for text in everything for path in _PATH.findall(text)}
    in_paths = {word for path in paths for word in (*path.split("/"), *re.split(r"[\W_]", path))}
    sure = {*_names(_USERS, everything), *users}
    likely = {*sure, *_names(_FOLDERS, everything), *in_paths.intersection(neighbours)}
    names = set(filter(_is_somebody, likely))
    names |= set(filter(_is_somebody, _beside(names, paths)))
    return {name: name in sure for name in names}


def _means_the_user(text: str, start: int, end: int, is_sure: bool) -> bool:
    """Whether the name at this place can mean nothing else."""
    before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
    is_folder, ends_word = before in "/\\=", not _is_letter(after)
    is_login = after == "@" and not (before.isalnum() or before == "_")
    if _EVERYDAY.fullmatch(text[start:end]):
        return is_login or (is_folder and not (after.isalnum() or after in "_.-"))
    if is_sure:
        return ends_word and not _is_letter(before)
    # A folder of that name, or one named after it, such as /mnt/mara_data/ or /mnt/data-mara/.
    return is_login or (is_folder and ends_word) or (before in "_-" and after == "/")


def _is_letter(character: str) -> bool:
    """Whether it is an ASCII letter or digit. Chinese puts no space around a name."""
    return character.isascii() and character.isalnum()


def _beside(names: set[str], paths: Iterable[str]) -> set[str]:
    """The folders beside those of known users, which are probably other users'."""
    children: dict[str, set[str]] = defaultdict(set)
    homes = set()
    for path in paths:
        folders = path.split("/")[:-1]
        for depth in range(3, len(folders)):
            parent, name = "/".join(folders[:depth]), folders[depth]
            children[parent].add(name)
            if name in names and name not in folders[:depth]:
                homes.add(parent)
    return {name for home in homes for name in children[home]}


def _is_somebody(name: str) -> bool:
    return bool(re.fullmatch(_NAME, name.replace(" ", ""))) and not _NOBODY.fullmatch(name)


def _names(patterns: Iterable[str], everything: list[str]) -> set[str]:
    text = "\n".join(everything)
    found = (each for pattern in patterns for each in re.finditer(pattern, text))
    return {each.groups()[-1] for each in found}
