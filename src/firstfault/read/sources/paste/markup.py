"""Markdown, HTML and typographers' punctuation.

Patterns are compiled where they are used: most logs need none, and start-up time counts.
"""

import re

_PUNCTUATION = {
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f", " "),
    **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\u00ad", ""),
    **dict.fromkeys("\u2028\u2029", "\r"),
    "\u2026": "...",
    "\u2192": "->",
}
_DASHES = dict.fromkeys("\u2010\u2011\u2013\u2212", "-")
_LOG_WORDS = rb'Traceback \(|File "|Error\b|ERROR|\[rank\d|NCCL (?:INFO|WARN)|exitcode|frame #'


def undo_typography(text: bytes) -> bytes:
    if text.isascii():
        return text
    if b"File \x93" in text:  # saved as Windows-1252
        text = text.decode("cp1252", "replace").encode()
    # Among straight quotes a dash is as the job printed it, and may be why an option was refused.
    is_typeset = bool(re.search(rb"\xe2\x80[\x98\x99\x9c]", text))
    if is_typeset:
        # A dash that opens a word was the two hyphens of an option.
        text = re.sub(rb"\xe2\x80[\x93\x94](?<=[ '\"\x98\x9c]...)(?=[a-z])", b"--", text)
    for fancy, plain in (_PUNCTUATION | _DASHES if is_typeset else _PUNCTUATION).items():
        encoded = fancy.encode()
        if encoded[-1] in text:
            text = text.replace(encoded, plain.encode())
    return text


def undo_html(text: bytes) -> bytes:
    if b"<" in text and re.search(rb"<(?:br ?/?>|/pre>|/code>|/span>|/p>)", text):
        text = re.sub(rb"(?:<br ?/?>|</p>|</div>)(\n?)", lambda end: end[1] or b"\r", text)
        text = re.sub(rb"</?(?:pre|code|span|font|div|p|b)(?: [^<>\n]{0,400})?>", b"", text)
    if b"&" in text and re.search(rb"&(?:quot|lt|gt|nbsp|amp|#34|#0?39|#x27);", text):
        text = re.sub(rb"&(?:amp;)?(#?[0-9A-Za-z]{2,8};)", _entity, text)
    return text


def _entity(match: re.Match[bytes]) -> bytes:
    import html

    name = "&" + match[1].decode()
    plain = html.unescape(name)
    return plain.replace("\n", "\r").encode() if len(plain) == 1 else name.encode()


def undo_markdown(text: bytes) -> bytes:
    if text.startswith(b">") or b"\n>" in text:
        text = re.sub(rb"(?m)(?:^>.*\n?){1,1000}", _unquote, text)
    if _is_indented_block(text):
        text = re.sub(rb"(?m)^(?:    |\t)", b"", text)
    if b"```" in text:
        text = re.sub(rb"(?m)^ {0,3}```+[\w+-]* *$", b"", text)
        text = re.sub(rb"```+(?:(?:auto|bash|console|log|python|sh|shell|text)\b)? ?", b"\r", text)
    if b"**" in text:
        # Markdown takes __init__ for bold, and may pad it with a space.
        text = re.sub(rb"/ ?\*\*(init|main)\*\* ?\.py", rb"/__\1__.py", text)
        text = re.sub(rb", in \*\*(\w{1,40})\*\*", rb", in __\1__", text)
    if b"](http" in text:
        text = re.sub(rb"\[([^][\n]{1,300})\]\(https?://[^()\s]{1,500}\)", rb"\1", text)
    if b"\\" in text and re.search(rb"\\(?:_(?<=[A-Za-z0-9].{2})[A-Za-z0-9]|\[rank|<\w)", text):
        text = b"\n".join(map(_unescape, text.split(b"\n")))
    return text


def _is_indented_block(text: bytes) -> bool:
    """Most lines are indented, and with them what Python and torch print at the left edge."""
    if 2 * (text.count(b"\n    ") + text.count(b"\n\t")) < text.count(b"\n"):
        return False
    at_edge = rb'(?:Traceback \(|  File "|\[rank\d)'
    if re.search(rb"(?m)^" + at_edge, text):
        return False
    is_all_indented = not re.search(rb"(?m)^(?!    |\t|$)", text)
    return is_all_indented or bool(re.search(rb"(?m)^(?:    |\t)" + at_edge, text))


def _unquote(match: re.Match[bytes]) -> bytes:
    """Megatron starts its own lines with "> ", so a quote must also look like a quoted log."""
    block = match[0]
    if (
        len(block) * 2 > len(match.string)
        or block.count(b"\n") > 99
        or re.search(_LOG_WORDS, block)
    ):
        return re.sub(rb"(?m)^(?:> ?){1,8}", b"", block)
    return block


def _unescape(line: bytes) -> bytes:
    if b"\\" in line and not re.search(rb"\b[A-Za-z]:\\[A-Za-z]", line):  # not a Windows path
        line = re.sub(rb"\\([!-/:-@\[-`{-~]|$)", rb"\1", line)
    line = line.replace(b"\\[rank", b"[rank")
    # torchrun's rules of = and - turn the lines above them into headings.
    if line.startswith((b"# ", b"## ")) and re.search(rb"FAILED|Failures:|" + _LOG_WORDS, line):
        line = line.lstrip(b"#")[1:]
    return line.removesuffix(b"  ")
