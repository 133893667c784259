"""Reads CUDA C++ for what the compiler cannot tell: its parameters' names, and its host code."""

import re
from pathlib import Path
from typing import NamedTuple

COMMENTS_AND_STRINGS = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|' r"'\\?.'", re.S)
DIRECTIVE = re.compile(r"^[ \t]*#(?:.*\\\n)*.*", re.M)
LOCAL_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"\n]+)', re.M)
# What stands between `__global__` and the name is a return type, and attributes with arguments.
KERNEL = re.compile(r"\b__global__\b[^;{}]*?\b(?!__)(?!void\b)(\w+)\s*\(")
ATTRIBUTE = re.compile(r"\b__\w+__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


class Declaration(NamedTuple):
    """The names of a kernel's parameters, and of its template's, with the defaults of those."""

    parameters: list[str]
    template: dict[str, str | None]


def read(path: Path) -> str:
    """Bytes that are not UTF-8, as in a comment, reach the compiler as they are."""
    return path.read_text("utf-8-sig", "surrogateescape")


def local_headers(text: str, folders: list[Path]) -> dict[Path, str]:
    """The files in these folders that the source includes, each with the name that it uses."""
    texts = [(text, folders)]
    found: dict[Path, str] = {}
    for each, places in texts:
        for name in LOCAL_INCLUDE.findall(each):
            path = next((p.resolve() for at in places if (p := at / name).is_file()), None)
            if path and path not in found:
                found[path] = name
                texts.append((read(path), [path.parent, *folders]))
    return found


def with_headers(text: str, folders: list[Path]) -> str:
    """The source and its headers in these folders, with no comments or strings."""
    texts = [text, *map(read, local_headers(text, folders))]
    return "\n".join(COMMENTS_AND_STRINGS.sub(" ", each) for each in texts)


def kernels(code: str) -> dict[str, Declaration]:
    """Every `__global__` function, except for those that a macro declares."""
    code = ATTRIBUTE.sub(" ", DIRECTIVE.sub("", code))
    found: dict[str, Declaration] = {}
    for match in KERNEL.finditer(code):
        statement = code[
            max(code.rfind(mark, 0, match.start()) for mark in ";{}") + 1 : match.end()
        ]
        opening = re.search(r"\btemplate\s*<", statement)
        template = {}
        for each in _items(statement, opening.end()) if opening else ():
            declared, _, default = each.partition("=")
            template[_name(declared)] = default.strip() or None
        parameters = [_name(each.partition("=")[0]) for each in _items(code, match.end())]
        # An explicit instantiation names no template parameters, and a prototype may name nothing.
        if match[1] not in found or template or not found[match[1]].template:
            found[match[1]] = Declaration([] if parameters == ["void"] else parameters, template)
    return found


def without_host_functions(text: str, headers: str) -> str:
    """Blanks the functions that only the host can run, such as `main`. Lines keep their numbers."""
    # A macro in a function's head may stand for `__device__`.
    kept = {"__global__", "__device__", "constexpr", "struct", "class", "union", "enum"}
    kept |= set(re.findall(r"#\s*define\s+(\w+)[^\n]*__(?:global|device)__", text + headers))
    text = COMMENTS_AND_STRINGS.sub(lambda m: _blank(m) if m[0][0] == "/" else m[0], text)
    directives = list(DIRECTIVE.finditer(text))
    code = COMMENTS_AND_STRINGS.sub(_blank, DIRECTIVE.sub(_blank, text))
    start = depth = 0
    is_host = False
    for mark in re.finditer(r"[;{}]", code):
        head = code[start : mark.start()]
        opens_scope = depth == 0 and re.search(r"\b(namespace\b[\w\s:]*|extern\s*)$", head)
        if mark[0] == "{" and not opens_scope:
            if depth == 0:
                words = set(re.findall(r"\w+", re.sub(r"\btemplate\s*<[^>]*>", "", head)))
                is_host = head.rstrip().endswith(")") and not words & kept
            depth += 1
        elif mark[0] == "}" and depth:
            depth -= 1
            if depth == 0 and is_host:
                blanked = re.sub(r"[^\n]", " ", text[start : mark.end()])
                text = text[:start] + blanked + text[mark.end() :]
        if depth == 0:
            start = mark.end()
    for each in directives:  # Those in and before the blanked functions are put back.
        text = text[: each.start()] + each[0] + text[each.end() :]
    return text


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", match[0])


def _items(code: str, start: int) -> list[str]:
    """The parts, between commas, of the list whose opening bracket lies just before `start`."""
    items = []
    depth = 0
    for mark in re.compile(r"[][()<>,]").finditer(code, start):
        depth += (mark[0] in "([<") - (mark[0] in ")]>")
        if depth < 0 or (depth == 0 and mark[0] == ","):
            items.append(code[start : mark.start()])
            start = mark.end()
        if depth < 0:
            break
    return [item for item in items if item.strip()]


def _name(declaration: str) -> str:
    words = re.findall(r"[A-Za-z_]\w*", re.sub(r"\[[^]]*\]", "", declaration))
    return words[-1] if words else ""
