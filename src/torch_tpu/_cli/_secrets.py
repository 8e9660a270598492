"""Keeps credentials, and the names of the user's machines, out of `doctor`'s report."""

import os
import re
import socket

HIDDEN = "<hidden>"
PREFIXES = ("TORCH_TPU_", "TPU_", "CLOUD_TPU_", "LIBTPU_", "MEGASCALE_", "XLA_", "PJRT_")
# The report shows the values of these variables. Of any other, it shows at most the name.
_PUBLIC_NAME = re.compile(
    r"TORCH_TPU_(PLUGIN|CPU_DEVICES|MODE|FALLBACK|BUCKETS|TRANSPORT|CACHE_DIR|TRUST_CACHE"
    r"|ADAPTERS|MESH|DUMP|TOPOLOGY)"
    r"|TPU_(\w+_BOUNDS|TOPOLOGY\w*|ACCELERATOR_TYPE|VISIBLE_CHIPS|VISIBLE_DEVICES|WORKER_ID"
    r"|PROCESS_PORT|SKIP_MDS_QUERY)"
    r"|CLOUD_TPU_TASK_ID|MEGASCALE_(NUM_SLICES|SLICE_ID)|LIBTPU_INIT_ARGS|XLA_FLAGS|PJRT_DEVICE"
)
_SECRET_WORD = r"(?:token(?!izer)|secret|passw(?:or)?d|credentials?|key|auth|cookie)"
_PATTERNS = (
    # A flag or a field, such as --api_key=value.
    re.compile(rf"({_SECRET_WORD}=)\S+", re.IGNORECASE),
    re.compile(r"(\bBearer )\S+"),
    # The user and password in a URL.
    re.compile(r"(://)[^\s/@]+(?=@)"),
    # An IPv4 address other than loopback.
    re.compile(r"(^|[^\w.-])(?!127\.)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"),
)
# A shorter value, such as "1" or "false", would match ordinary text.
_SHORTEST_SECRET = 6


def variables() -> list[str]:
    """Returns NAME=value for each variable that bears on the device."""
    return [
        f"{name}={value if _PUBLIC_NAME.fullmatch(name) else HIDDEN}"
        for name, value in sorted(os.environ.items())
        if name.startswith(PREFIXES)
    ]


def _private_values() -> list[str]:
    values = [socket.gethostname()]
    for name, value in os.environ.items():
        if re.search(_SECRET_WORD, name, re.IGNORECASE):
            values += [value, *value.splitlines()]
        elif name.startswith(PREFIXES) and not _PUBLIC_NAME.fullmatch(name):
            values += value.split(",")
    # The longest go first, so that hiding one value cannot leave a part of another.
    return sorted((v for v in values if len(v) >= _SHORTEST_SECRET), key=len, reverse=True)


def hide(text: str) -> str:
    """Removes what is private from any text, such as a plugin's log."""
    for value in _private_values():
        text = text.replace(value, HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    home = os.environ.get("HOME", "").rstrip("/")
    return re.sub(rf"(?<![\w/]){re.escape(home)}\b", "~", text) if home else text
