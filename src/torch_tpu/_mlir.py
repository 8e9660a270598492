"""Just enough of MLIR's syntax to read a module's signature, and to splice it into a program."""

import re
from itertools import pairwise
from typing import NamedTuple

STRING = r'"(?:\\.|[^"\\\n])*"'
TOKEN = re.compile(rf"//[^\n\r]*|@?{STRING}|[@#!%^][\w.$-]+|[\w.$]+|->|\S")
VISIBILITIES = ("public", "private", "nested")


class Item(NamedTuple):
    """A single token, or a pair of brackets with everything between them."""

    text: str
    start: int
    end: int


def _items(text: str) -> list[Item]:
    items, start, depth = [], 0, 0
    for token in TOKEN.finditer(text):
        if depth == 0:
            start = token.start()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth == 0 and not token[0].startswith("//"):
            items.append(Item(text[start : token.end()], start, token.end()))
    if depth != 0:
        raise ValueError("the brackets of the StableHLO module do not match")
    return items


def _words(text: str) -> list[str]:
    return [item.text for item in _items(text)]


def _unquoted(symbol: str) -> str:
    return "@" + symbol[2:-1] if symbol.startswith('@"') else symbol


def unwrapped(text: str) -> str:
    """Returns the text without the `module { }` around its functions, if it has one."""
    items = _items(text)
    words = [item.text for item in items]
    first = next((i for i, word in enumerate(words) if word in ("module", "builtin.module")), None)
    if first is None:
        return text
    for i in range(first + 1, len(items)):
        if words[i].startswith("{") and words[i - 1] != "attributes":
            last = items[min(i + 2, len(items) - 1) if words[i + 1 : i + 2] == ["loc"] else i]
            return "\n".join([text[: items[first].start], words[i][1:-1], text[last.end :]])
    raise ValueError("the StableHLO module has no body")


def _first_type(words: list[str]) -> list[str]:
    depth = 0
    for count, (word, following) in enumerate(pairwise([*words, ""]), start=1):
        depth += (word == "<") - (word == ">")
        if depth == 0 and following != "<":
            return words[:count]
    return words


def _types_in(words: list[str], aliases: dict[str, str]) -> list[str]:
    """Returns the types in a list like `%x: tensor<f32> {a.b}, %y: !alias`. Names are optional."""
    types = []
    while words:
        words = words[2:] if words[0].startswith("%") else words
        spelling = _first_type(words)
        types.append(aliases.get("".join(spelling), "".join(spelling)))
        rest = words[len(spelling) :]
        words = rest[rest.index(",") + 1 :] if "," in rest else []
    return types


def signature(text: str) -> tuple[list[str], list[str]]:
    """Returns the argument types and the result types of an unwrapped module's `main`."""
    words, aliases = _words(text), dict[str, str]()
    for i, (name, following) in enumerate(pairwise(words)):
        if name.startswith("!") and following == "=":
            aliases[name] = "".join(_types_in(_first_type(words[i + 2 :]), aliases))
    for i, (name, arguments) in enumerate(pairwise(words)):
        if _unquoted(name) == "@main" and arguments.startswith("("):
            results = _first_type(words[i + 3 :]) if words[i + 2 : i + 3] == ["->"] else []
            if results and results[0].startswith("("):
                results = _words(results[0][1:-1])
            return _types_in(_words(arguments[1:-1]), aliases), _types_in(results, aliases)
    raise ValueError("the StableHLO module has no `func.func @main`")


def _without_aliases(text: str) -> str:
    """Writes each alias out where it is used. MLIR takes no definition of one within a module."""
    items = _items(text)
    starts = [i for i, (a, b) in enumerate(pairwise(items)) if a.text[0] in "#!" and b.text == "="]
    functions = [i for i, item in enumerate(items) if item.text.strip('"') == "func.func"]
    meanings: dict[str, str] = {}

    def expanded(part: str) -> str:
        return TOKEN.sub(lambda token: meanings.get(token[0], token[0]), part)

    kept, position = "", 0
    for start in starts:
        last = min((i for i in starts + functions if i > start), default=len(items)) - 1
        meaning = expanded(text[items[start + 2].start : items[last].end])
        # The alias of a location is used within `loc(...)` already.
        is_location = items[start + 2].text == "loc"
        meanings[items[start].text] = (
            meaning[meaning.index("(") + 1 : -1] if is_location else meaning
        )
        kept += text[position : items[start].start]
        position = items[last].end
    return expanded(kept + text[position:])


def as_library(text: str, prefix: str) -> str:
    """Returns an unwrapped module's functions in a form that can join another program.

    The functions become private, and every symbol gets `prefix`, so that none clashes.
    """
    text = _without_aliases(text)
    items = _items(text)
    names = {_unquoted(item.text) for item in items if item.text.startswith("@")}
    for keyword, following in reversed(list(pairwise(items))):
        if keyword.text == "func.func":
            rest = following.end if following.text in VISIBILITIES else following.start
            text = f"{text[: keyword.end]} private {text[rest:]}"
    previous = ""

    def rename(token: re.Match[str]) -> str:
        nonlocal previous
        word = token[0]
        # A custom call names code in the plugin, so its target is never renamed.
        is_own = _unquoted(word) in names and not previous.endswith("custom_call")
        previous = word
        sigil = 2 if word.startswith('@"') else 1
        return word[:sigil] + prefix + word[sigil:] if is_own else word

    return TOKEN.sub(rename, text) + "\n"
