"""Reads `cargo metadata` and prints `USER OWNER ITEM` for each module that names an item of another in its crate.

Re-exports are followed to the module that defines the item. Code under `#[cfg(test)]` is left out.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

PARSER = Parser(Language(tree_sitter_rust.language()))
NOT_CODE = {"line_comment", "block_comment", "string_literal", "raw_string_literal", "visibility_modifier"}
RustPath = tuple[str, ...]


@dataclass(eq=False)
class Module:
    name: str
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    imported: dict[str, RustPath] = field(default_factory=dict)
    globs: list[RustPath] = field(default_factory=list)
    named: list[RustPath] = field(default_factory=list)


def text(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def without_tests(node: Node) -> Iterator[Node]:
    is_test = False
    for child in node.children:
        if child.type == "attribute_item":
            is_test |= text(child) == "#[cfg(test)]"
        elif child.type not in NOT_CODE:
            if not is_test:
                yield child
            is_test = False


def imports(node: Node, prefix: RustPath) -> Iterator[tuple[str, RustPath]]:
    """Each name that a `use` tree binds, with its path."""
    if node.type == "use_list":
        for child in node.named_children:
            yield from imports(child, prefix)
        return
    written = node.child_by_field_name("path") if node.type in ("scoped_use_list", "use_as_clause") else node
    path = prefix + tuple(re.findall(r"\w+|\*", text(written)))
    if inner := node.child_by_field_name("list"):
        yield from imports(inner, path)
    else:
        path = path[:-1] if path[-1] == "self" else path
        yield text(node.child_by_field_name("alias")) or path[-1], path


def tokens(node: Node, module: Module) -> Iterator[str]:
    """The tokens of an item. Its `use` declarations are recorded in `module` instead."""
    if node.type == "use_declaration":
        for name, path in imports(node.named_children[-1], ()):
            if name == "*":
                module.globs.append(path[:-1])
            else:
                module.imported[name] = path
            module.named.append(path)
    elif node.child_count == 0:
        yield text(node)
    else:
        for child in without_tests(node):
            yield from tokens(child, module)


def load(module: Module, body: Node | Path, folder: Path) -> Iterator[Module]:
    """Fills in `module`, whose children's files are in `folder`, and yields it and its descendants."""
    yield module
    for item in without_tests(PARSER.parse(body.read_bytes()).root_node if isinstance(body, Path) else body):
        name = text(item.child_by_field_name("name"))
        if item.type == "mod_item":
            child = module.children[name] = Module(f"{module.name}::{name}", module)
            file = folder / f"{name}.rs" if (folder / f"{name}.rs").exists() else folder / name / "mod.rs"
            yield from load(child, item.child_by_field_name("body") or file, folder / name)
        else:
            module.defined.add(name)
            # Paths are read from tokens, since the arguments of a macro have no syntax tree.
            paths = re.findall(r"\w+(?: :: \w+)+", " ".join(tokens(item, module)))
            module.named += [tuple(path.split(" :: ")) for path in paths]


def owner(module: Module, path: RustPath, depth: int = 0) -> Module | None:
    """The module that defines what `path` names. It is None for a module, and for an item of another crate."""
    if not path or depth > 20:
        return None
    head, rest = path[0], path[1:]
    if head == "self":
        return owner(module, rest, depth)
    if head == "crate":
        return owner(module.parent, path, depth) if module.parent else owner(module, rest, depth)
    if head == "super":
        return module.parent and owner(module.parent, rest, depth)
    if head in module.children and rest:
        return owner(module.children[head], rest, depth)
    if head in module.defined or head == "*":
        return module
    if head in module.imported:
        return owner(module, module.imported[head] + rest, depth + 1)
    if head in module.children:
        return None
    found = (owner(module, glob + path, depth + 10) for glob in module.globs)
    return next(filter(None, found), None)


def main() -> None:
    for package in json.load(sys.stdin)["packages"]:
        for target in package["targets"]:
            if {"lib", "bin"} & set(target["kind"]):
                root = Path(target["src_path"])
                for module in list(load(Module(f"{target['name']}.{target['kind'][0]}", None), root, root.parent)):
                    owners = {owner(module, path): path for path in module.named}
                    for other, path in owners.items():
                        if other and other is not module:
                            print(module.name, other.name, "::".join(path))


if __name__ == "__main__":
    main()
