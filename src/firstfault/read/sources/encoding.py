"""Whether bytes are text, and in which encoding."""

import codecs
import re
from collections.abc import Iterator

from firstfault.model.encodings import marked_encoding

_SAMPLE = 1024
# With no mark, a log still shows its width: it holds runs of ASCII, padded with zeros.
_WIDE = (("utf-32-le", 4, 0), ("utf-32-be", 4, 3), ("utf-16-le", 2, 0), ("utf-16-be", 2, 1))
# Formats whose first bytes can pass for text: pickle, safetensors, zip, NumPy, PDF, GGUF, and
# TensorBoard's and Weights & Biases' event files.
_BINARY_MAGIC = re.compile(
    rb'\x80[\x02-\x05]|.{4}\0{4}\{"|PK\x03\x04|\x93NUMPY|%PDF-|GGUF[\x01-\x09]\0|:W&B'
    rb"|.{20,30}brain\.Event:",
    re.DOTALL,
)
# All but the control codes that no terminal output holds. NUL is judged apart.
_TEXT_BYTES = bytes([0, 7, 8, 9, 10, 11, 12, 13, 27, *range(32, 256)])


def wide_encoding(head: bytes) -> str | None:
    """The codec for UTF-16 or UTF-32 text; None for anything else."""
    if marked := marked_encoding(head):
        return marked
    if b"\0" not in head:
        return None
    for encoding, width, low in _WIDE:
        sample = head[: min(len(head), _SAMPLE) // width * width]
        units = len(sample) // width
        if sample[low::width].count(0) < 0.2 * units and all(
            sample[i::width].count(0) > (0.9 if abs(i - low) > 1 else 0.3) * units
            for i in range(width)
            if i != low
        ):
            return encoding
    return None


def is_binary(head: bytes, encoding: str | None) -> bool:
    """Some NULs or invalid bytes do not make a log binary."""
    if _BINARY_MAGIC.match(head):
        return True
    if encoding:
        head = head.decode(encoding, "replace").encode()
    if head.isascii() and b"\0" not in head and not head[:256].translate(None, _TEXT_BYTES):
        return False
    content = head.replace(b"\0", b"")
    controls = len(content.translate(None, _TEXT_BYTES))
    if not content or controls > 2 + len(content) // 25:
        return True
    # Tensors of like values can lack control codes, but they lack words too.
    invalid = len(content) - len(content.decode(errors="ignore").encode())
    return invalid > len(content) // 3 and content.count(b" ") < len(content) // 50


def to_utf8(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    for text in codecs.iterdecode(blocks, encoding, "replace"):
        yield text.encode()
