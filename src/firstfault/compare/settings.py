"""Find the configuration values in a line of output, without measurements and a run's own ids."""

from __future__ import annotations

import re
from collections.abc import Iterator

from firstfault.privacy.secrets import looks_random, secret_spans

_NAME = r"[A-Za-z_][\w.-]{0,60}"
_VALUE = (
    r"""'[^']{0,200}'|"[^"]{0,200}"|\[[^][]{0,200}\]|\([^()]{0,200}\)|[^\s,;(){}\[\]|]{1,200}"""
)
# A line that is one setting may have words for its name: `Num examples = 1,000`.
_WHOLE_LINE = re.compile(
    rf"""['"]?(?!.* --)([A-Za-z][\w ().,&/-]{{0,80}}?)['"]?"""
    rf"""(?: *=|: | \.{{2,}}) *(\d[\d,]*\d|{_VALUE}),?"""
)
# Among others, a value ends at a separator or at the next setting. In prose, words would follow.
_PAIR = re.compile(
    rf"""(?<![\w./-])['"]?({_NAME})['"]?(?: ?= ?|: )({_VALUE})"""
    rf"(?= *(?:[,;|)}}\]]|$)| +{_NAME}[=:])"
)
_FLAG = re.compile(rf"(?<!\S)(--{_NAME})[ =](?!--)([^\s'\",\]]{{1,200}})")
# By the end of a name, with `_` between its words.
_OWN_TO_A_RUN = re.compile(
    r"(?:^|_)(?:[pgut]?ids?|uuid|jobid|key|hash|fingerprint|ports?|addr(?:ess)?|ips?|url|uri"
    r"|endpoint|hosts?|hostname|nodelist|list|master|server|rank|index|idx|date|now"
    r"|(?:run|exp|experiment|job|task|session|trial|wandb|pod|(?<!per_)node|host)(?:_?name|_group)?"
    r"|(?:out(?:put)?|log(?:s|ging)?|save|work|run|exp|results?|te?mp|tensorboard|wandb|root)"
    r"_?(?:dir|path|file|folder)|save|to|at|on|in|from|version|visible_devices)$"
)
_MEASURED = re.compile(
    r"(?:^|_)(?:time|timestamp|start(?:ed)?|end(?:ed)?|finished|elapsed|eta|took|duration|runtime"
    r"|latency|s|ms|sec(?:ond)?s?|loss|acc(?:uracy)?|ppl|perplexity|score|reward|(?<!max_)grad_norm"
    r"|mem(?:ory)?|free|used|usage|available|allocated|reserved|peak|[kmg]i?b|throughput|speed"
    r"|t?flops|mfu|epoch|step|iter(?:ation)?|percent)$"
)
_SECRET = re.compile(r"secret|passw|credential|auth|(?:^|_)(?:token|pwd|pass)$")
_LONG_FRACTION = re.compile(r"-?(?=[\d.]*?[1-9](?:\.?\d){2,}?(?<!0))\d*\.\d+(?:[eE][-+]?\d+)?")
_FRACTION = re.compile(r"-?\d*\.\d+")
_TUNED = re.compile(r"lr|rate|beta|decay|eps|momentum|ratio|frac|utilization|dropout|scale")
_QUANTITY = re.compile(r"[\d.]+(?:%|[mu]?s|[kKMG]i?B)")


def settings_in(text: str, *, is_at_work: bool = False) -> Iterator[tuple[str, str, str]]:
    """The name, value and text of each setting that two like runs would have in common.

    Once a job `is_at_work`, any fraction that it prints is taken for a measurement.
    """
    whole = _WHOLE_LINE.fullmatch(text)
    for found in [whole] if whole else [*_PAIR.finditer(text), *_FLAG.finditer(text)]:
        name, value = found[1], found[2].strip("'\"")
        if value and _is_setting(name, value) and not (is_at_work and _FRACTION.fullmatch(value)):
            yield name.strip(), value, found[0]


def _is_setting(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_")
    if _OWN_TO_A_RUN.search(words) or _MEASURED.search(words) or _QUANTITY.fullmatch(value):
        return False
    # People choose round numbers, and a short seed.
    if _LONG_FRACTION.fullmatch(value) and not _TUNED.search(words):
        return False
    if any(map(looks_random, re.findall(r"[^\W_]{20,}", value))):
        return False
    if "seed" in words and len(value) > 5:
        return False
    # Masking finds a secret by the name beside it, which a change keeps in a field of its own.
    return not (_SECRET.search(words) or any(secret_spans(f"{name}={value}")))
