"""What a fetch takes of a version, where that depends on the version's own leaves."""

import dataclasses

from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._tree._leaf import name_of

# A relay passes on whole parts, so more of them shorten each hop. Each costs a call at both ends.
MIN_PART_BYTES = 32 << 20


def cut(sizes: list[int], ties: dict[int, int]) -> list[list[int]]:
    """The leaves of each part. `ties` gives the earlier leaf with which a leaf must stay."""
    limit = max(sum(sizes) // m.MAX_PARTS, MIN_PART_BYTES)
    parts: list[list[int]] = [[]]
    part_of: list[list[int]] = []
    filled = 0
    for i, size in enumerate(sizes):
        if i in ties:
            part_of.append(part_of[ties[i]])
        else:
            if filled >= limit and len(parts) < m.MAX_PARTS:
                parts.append([])
                filled = 0
            part_of.append(parts[-1])
            filled += size
        part_of[-1].append(i)
    return parts


def for_contents(wish: m.Wish, contents: m.Contents) -> m.Wish:
    """The wish of a fetch without a template, with the selection that it has in this version.

    The publisher and each of the subscriber's processes work that out for themselves.
    """
    assert wish.prefix is not None
    leaves = [leaf for leaf in contents.leaves if leaf.path.startswith(wish.prefix)]
    members = cut([leaf.size for leaf in leaves], {})
    parts = tuple(m.Part(tuple(leaves[i].path for i in each)) for each in members)
    budget = wish.selection.budget * len(wish.selection.parts) / len(parts)
    return dataclasses.replace(wish, selection=m.Selection(parts, (), budget or 1.0))


def left_out(selection: m.Selection, contents: m.Contents) -> m.Failure | None:
    """What a strict fetch fails with, if anything. Callables are never sent, so none is missed."""
    wanted = {path for part in selection.parts for path in part.paths}
    missing = [x.path for x in contents.leaves if x.path not in wanted and x.kind != "callable"]
    if not missing:
        return None
    more = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
    return m.Failure(
        "mismatch",
        f"{name_of(missing[0])} is published but missing from dsts{more}; "
        f"subscriber.specs(host=True) lists every path. Add them to dsts, a host leaf as any value "
        f"such as 0, or leave out strict=True",
    )
