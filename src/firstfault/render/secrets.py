"""Mask tokens, keys and passwords, in every format and with no way to turn it off."""

from __future__ import annotations

import re
from collections.abc import Iterator

from firstfault.render.rewrite import Report, rewrite, texts

MASK = "***"
_DISTINCTIVE = 12  # from this length, a secret is also masked where nothing announces it

# Each rule is words, one of which the lower-cased text must hold, and a pattern whose last group
# is the secret. Most reports hold none of the words, and so compile no pattern.
_SHAPES = (
    (("hf_", "api_org_"), r"\b((?:hf|api_org)_(?=[a-z0-9]*[A-Z])[A-Za-z0-9]{16,})"),
    (
        ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "wandb_v1_"),
        r"\b((?:gh[pousr]|github_pat|wandb_v1)_\w{16,})",
    ),
    (
        ("sk-", "glpat-", "nvapi-", "pypi-", "xox"),
        r"(?<![\w/-])((?:sk|glpat|nvapi|pypi(?=-AgE)|xox[a-z])-(?=[\w-]*[A-Z0-9])[\w-]{20,})",
    ),
    (("akia", "asia"), r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b"),
    (("aiza", "ya29.", "dapi"), r"\b(AIza[\w-]{30,}|ya29\.[\w.-]{20,}|dapi[0-9a-f]{32})"),
    (("eyj",), r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?)"),
    (("://",), r"://[^\s/:@]*:(?![$<{])([^\s/]{3,})@[\w\[]"),
    (("://",), r"://(\w{20,})(?::[^\s/@]*)?@"),
    (("hooks",), r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{12,})"),
    (("sig", "x-amz-"), r"(?i)[?&;][\w-]*(?:sig|signature|credential|token)=([^\s&'\"]{8,})"),
    (("bearer",), r"(?i:\bbearer) +(?=[\w.~+/=-]*[\dA-Z])([\w.~+/=-]{12,})"),
    (("authorization",), r"(?i)authorization['\"]?[:=] *['\"]?(?:basic|token) +([\w.+/=-]{8,})"),
    (("sshpass", " login"), r"(?:sshpass|(?:docker|podman) login\b[^;&|]*?) -p +(?![$<{])(\S{3,})"),
    (("curl",), r"\bcurl\b[^;&|]*? (?:-u|--user) +['\"]?[^\s:]*:(?![$<{])([^\s'\"]{3,})"),
    (("wandb",), r"wandb[ .]login\b.{0,24}?((?:local-)?\b[0-9a-f]{40})\b"),
    (("private key",), r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----\s*([^-\s].{8,}?)\s*(?:-----|$)"),
)
_NAMES = ("token", "secret", "passw", "passphrase", "_pass", "_pwd", "key", "credential")
# NAME=value, "name": "value", --name value and '--name', 'value'.
_NAMED = (
    r"(?i)(?<![\w-])(?P<name>[\w-]{0,60}(?:" + "|".join(_NAMES) + r")(?:or)?[ds]?)"
    r"(?P<joint>\\?['\"]?\]? *[=:] *| +|['\"], *)"
    r"(?=(?:b?\\?(?P<quote>['\"]))?(?P<value>(?(quote)[^'\"\\\n]+|[^\s'\"`,;&)}]+)))"
)
_STAND_IN = r"(?i)[$<{%\[(*].*|.*(?:\.\.\.|\*\*\*)|none|null|true|false|x+|your\w*|os\..*"


def mask(report: Report) -> Report:
    """The same report without its secrets. No text grows, and masking twice changes nothing."""
    spans = {text: found for text in texts(report) if (found := list(_spans(text)))}
    if not spans:
        return report
    secrets = {text[start:end] for text, found in spans.items() for start, end in found}
    known = [secret for secret in secrets if len(secret) >= _DISTINCTIVE]

    def hide(text: str) -> str:
        elsewhere = [
            found.span()
            for secret in known
            if secret in text
            for found in re.finditer(re.escape(secret), text)
        ]
        pieces, position = [], 0
        for start, end in sorted([*spans.get(text, ()), *elsewhere]):
            if start >= position:
                pieces += [text[position:start], MASK]
            position = max(position, end)
        return "".join([*pieces, text[position:]])

    return rewrite(report, hide)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    lower = text.lower()
    for words, pattern in _SHAPES:
        for word in words:
            if word in lower:
                yield from (hit.span(1) for hit in re.finditer(pattern, text) if hit[1] != MASK)
                break
    if any(name in lower for name in _NAMES):
        for hit in re.finditer(_NAMED, text):
            if _is_secret(hit["name"], hit["joint"], hit["value"], quoted=bool(hit["quote"])):
                yield hit.span("value")
    # The body of a key file reaches us a line at a time, as the context of a quoted line.
    if len(text) in (64, 70) and re.fullmatch(r"(?=.*[G-Z])(?=.*[g-z])[A-Za-z0-9+/]+", text):
        yield 0, len(text)


def _is_secret(name: str, joint: str, value: str, *, quoted: bool) -> bool:
    """Training logs are full of tokens and keys that are no secret: `eos_token`, `key: loss`."""
    if len(value) < len(MASK) or re.fullmatch(_STAND_IN, value):
        return False
    if not ("=" in joint or ":" in joint or name.startswith("--")):
        # A table of the environment has only spaces after each name, and so has prose.
        return name.isupper() and "_" in name and _is_key(value)
    word = name.lower().replace("-", "_")
    if word.endswith(("password", "passwd", "passphrase")) or name.endswith(("_PASS", "_PWD")):
        code = re.fullmatch(r"(?i)[\w.]*(?:passw\w*|getpass.*)", value)
        prose = ":" in joint and value.isalpha() and value.istitle()
        return quoted or not (code or prose or value.startswith("-"))
    if re.search(r"(?:secret|(?:api|access|secret|account)_?key|(?:hf|hub|auth)_token)$", word):
        # A bare word is a variable's name, or prose.
        return bool((quoted or (name.isupper() and "=" in joint)) and len(value) >= 6) or (
            len(value) >= 8 and _looks_random(value)
        )
    return _is_key(value)


def _is_key(value: str) -> bool:
    return len(value) >= 16 and not value.startswith(("/", "~")) and _looks_random(value)


def _looks_random(value: str) -> bool:
    """Names of layers and files are short words between separators; a key has a long mixed run."""
    return any(
        re.search(r"\d[A-Za-z]|[a-z][A-Z]{2}", run) or len(run) >= 32
        for run in re.findall(r"[A-Za-z0-9+]{8,}", value)
    )
