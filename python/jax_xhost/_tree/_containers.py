"""The containers of a pytree as JSON, from which a receiver with no template builds its own.

A leaf is a note on what its shape and dtype leave out: 0 for nothing, 1 for a weak type, or the
name of a PRNG key's implementation. `None` is null. A container is ["list", children],
["tuple", children] or ["dict", children, keys]. Any other container is written as a dict of its
fields, so reading imports and unpickles nothing.
"""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from jax_xhost._base import _abi, _compat
from jax_xhost._tree import _placement

MAX_DEPTH = 64
MAX_NODES = 4 * _abi.MAX_LEAVES  # Leaves, containers and Nones together.

MALFORMED = "the sender's containers are malformed"

PLAIN, WEAK = 0, 1
Note: TypeAlias = int | str


class TooComplex(ValueError):
    def __init__(self) -> None:
        super().__init__(
            f"the sender's tree is nested more than {MAX_DEPTH} deep or is too large to be "
            f"received without a template; pass dsts"
        )


def encode(tree: Any) -> bytes:
    """Empty if the tree is nested too deep."""
    try:
        return json.dumps(_encode(tree, 0), separators=(",", ":")).encode()
    except TooComplex:
        return b""


def encode_dict(keys: list[str], notes: list[Note]) -> bytes:
    """Of one dict of leaves."""
    return json.dumps(["dict", notes, keys]).encode()


def _encode(node: Any, depth: int) -> Any:
    if node is None:
        return None
    if type(node) is _compat.ARRAY_TYPE:
        return _note(node)
    structure: Any
    children, structure = jax.tree.flatten_with_path(node, is_leaf=_all_but_the_first())
    if structure.node_data() is None:
        return _note(node)
    if depth == MAX_DEPTH:
        raise TooComplex
    encoded = [_encode(child, depth + 1) for _, child in children]
    if type(node) in (list, tuple):
        return [type(node).__name__, encoded]
    keys = [_key(entry) for (entry,), _ in children]
    if len(set(map(type, keys))) > 1:  # JAX could not sort them.
        keys = list(map(str, keys))
    return ["dict", encoded, keys]


def _all_but_the_first() -> Callable[[Any], bool]:
    """An `is_leaf` that lets JAX open one container, and none inside it."""
    answers = iter([False])
    return lambda node: next(answers, True)


def _key(entry: Any) -> int | str:
    """A key that gives the same path as this entry does."""
    match entry:
        case DictKey() | FlattenedIndexKey() if type(entry.key) is int:
            return entry.key
        case SequenceKey():
            return int(entry.idx)
        case GetAttrKey():
            return str(entry.name)
    return jax.tree_util.keystr((entry,), simple=True)


def _note(leaf: Any) -> Note:
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return PLAIN
    if _placement.is_key_dtype(leaf.dtype):
        return _compat.key_name(leaf.dtype)
    return WEAK if getattr(leaf, "weak_type", False) else PLAIN


def decode(text: bytes, make_leaf: Callable[[str, Note], Any]) -> Any:
    """The tree, with what `make_leaf` gives for each path and note.

    The text is a peer's. Raises ValueError if it is malformed or past a limit.
    """
    nodes = 0

    def build(node: Any, path: tuple[str, ...]) -> Any:
        nonlocal nodes
        nodes += 1
        if nodes > MAX_NODES or len(path) > MAX_DEPTH:
            raise TooComplex
        match node:
            case None:
                return None
            case int() | str():
                return make_leaf("/".join(path), node)
            case ["list" | "tuple" as kind, list(children)]:
                built = [build(child, (*path, str(i))) for i, child in enumerate(children)]
                return built if kind == "list" else tuple(built)
            case ["dict", list(children), list(keys)] if _are_keys(keys, len(children)):
                pairs = zip(keys, children, strict=True)
                return {key: build(child, (*path, str(key))) for key, child in pairs}
        raise ValueError(MALFORMED)

    if not text:
        raise TooComplex
    try:
        root = json.loads(text)
    except RecursionError:
        raise TooComplex from None
    except ValueError:
        raise ValueError(MALFORMED) from None
    return build(root, ())


def _are_keys(keys: list[Any], count: int) -> bool:
    return set(map(type, keys)) in (set(), {int}, {str}) and len(keys) == len(set(keys)) == count
