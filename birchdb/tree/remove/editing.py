"""Changing or deleting leaf entries in place, and mending the pages above them."""

from collections.abc import Callable

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.algebra import Rule
from birchdb.cf.cells import CHANGED, ERROR, ID, ROWS, WEIGHT, features_of
from birchdb.errors import InvalidValueError
from birchdb.tree import page_arrays
from birchdb.tree.errors import damage
from birchdb.tree.insert.blocks import sum_into_parents
from birchdb.tree.insert.one_by_one import merge_siblings
from birchdb.tree.page_arrays import COUNT, DIRTY, NEXT, NODE, PREV
from birchdb.tree.pages import Pages, positions_in, slots_of

# Takes cells and their places among the ids being edited, and returns the new cells.
# A cell left with no rows is deleted.
Edit = Callable[[Floats, Ints], Floats]

_THIN = 4  # A page that shrinks to this fraction of its capacity merges with a sibling.
_ROUNDING = 2 * np.finfo(np.float64).eps


def subtracted(cells: Floats, taken: Floats) -> Floats:
    """The cells without those rows. The error grows by the factor that a sum shrinks by."""
    if (taken[:, ROWS] > cells[:, ROWS]).any():
        raise InvalidValueError("more rows were to leave an entry than it holds")
    before = features_of(cells)
    with np.errstate(all="ignore"):
        after = before.minus(features_of(taken))
        shrinkage = np.where(after.ssd == before.ssd, 1, before.ssd / np.maximum(after.ssd, 0))
        shrinkage = np.maximum(np.abs(shrinkage).max(axis=1), before.n / after.n)
        shrinkage[(after.ssd < 0).any(axis=1)] = np.inf
        error = np.fmin((cells[:, ERROR] + _ROUNDING) * shrinkage, 1)
    is_lost = after.n <= before.n * _ROUNDING
    result = cells.copy()
    view = features_of(result)
    view.n[:] = np.where(is_lost, before.n, after.n)
    view.mean[:] = np.where(is_lost[:, None], before.mean, after.mean)
    view.ssd[:] = np.where(is_lost[:, None], 0, np.maximum(after.ssd, 0))
    result[:, ERROR] = np.where(is_lost, 1, error)
    result[:, ROWS] -= taken[:, ROWS]
    return result


def deleted(cells: Floats, places: Ints) -> Floats:
    cells[:, ROWS] = 0
    return cells


def edit_entries(pages: Pages, rule: Rule, ids: Ints, edit: Edit) -> None:
    """Apply the edit to the leaf entries with these ascending ids."""
    if not len(ids):
        return
    touched = np.unique(_owners(pages, ids))
    emptied, thin = _edit_pages(pages, touched, 0, ids, edit)
    for level in range(1, pages.head[page_arrays.HEIGHT]):
        parents = _owners(pages, -touched[::-1])[::-1]
        is_emptied = np.isin(touched, emptied)
        sum_into_parents(pages, touched[~is_emptied], parents[~is_emptied])
        thin_parents = parents[np.searchsorted(touched, thin)]
        bereaved = np.unique(parents[is_emptied])
        emptied, _ = _edit_pages(pages, bereaved, level, -emptied[::-1], deleted)
        for node_id, parent_id in zip(thin.tolist(), thin_parents.tolist(), strict=True):
            _merge_with_closest_sibling(pages, rule, node_id, parent_id)
        touched = np.unique(parents)
        shrunk = np.setdiff1d(np.union1d(bereaved, thin_parents), emptied)
        thin = np.array([i for i in shrunk if _is_thin(pages, i)], np.int64)
    if len(emptied):
        pages.head[[page_arrays.ROOT, page_arrays.HEIGHT]] = 0
    _shrink_root(pages)


def _owners(pages: Pages, ids: Ints) -> Ints:
    owners = pages.locate(ids)
    if not owners.all():
        lost = ids[owners == 0][0]
        raise damage(f"entry {lost} is missing" if lost > 0 else f"node {-lost} has no parent")
    return owners


def _is_thin(pages: Pages, node_id: int) -> bool:
    return len(pages.page(node_id)) <= max(pages.settings.branching // _THIN, 1)


def _edit_pages(
    pages: Pages, node_ids: Ints, level: int, ids: Ints, edit: Edit
) -> tuple[Ints, Ints]:
    """Returns the pages that were emptied, and the leaves that became thin."""
    emptied, thin = [node_ids[:0]], [node_ids[:0]]
    for group in pages.in_groups(len(node_ids)):
        frames = pages.load(node_ids[group], level)
        rows = pages.rows_of(frames)
        places, is_edited = positions_in(ids, pages.cells[rows, ID].astype(np.int64))
        cells = edit(pages.cells[rows[is_edited]], places[is_edited])
        cells[:, CHANGED] = 1
        pages.cells[rows[is_edited]] = cells
        pages.nodes[frames, DIRTY] = 1
        gone = cells[cells[:, ROWS] == 0, ID].astype(np.int64)
        if len(gone):
            pages.retire(gone)
            pages.head[page_arrays.LEAF_ENTRIES] -= 0 if level else len(gone)
            before, counts = pages.nodes[frames, COUNT], _close_gaps(pages, frames, rows)
            is_thin = (counts < before) & (counts <= pages.settings.leaf_size // _THIN)
            thin.append(node_ids[group][is_thin & (counts > 0)])
            emptied.append(node_ids[group][counts == 0])
            _unlink(pages, pages.nodes[frames[counts == 0]])
    return np.concatenate(emptied), np.concatenate(thin)


def _close_gaps(pages: Pages, frames: Ints, rows: Ints) -> Ints:
    is_kept = pages.cells[rows, ROWS] > 0
    homes = np.repeat(np.arange(len(frames)), pages.nodes[frames, COUNT])[is_kept]
    counts = np.bincount(homes, minlength=len(frames))
    sources, targets = rows[is_kept], frames[homes] * pages.stride + slots_of(counts)
    moves = sources != targets
    pages.cells[targets[moves]] = pages.cells[sources[moves]]
    pages.cells[targets[moves], CHANGED] = 1
    pages.nodes[frames, COUNT] = counts
    return counts


def _unlink(pages: Pages, nodes: Ints) -> None:
    """Drop these pages, and join the leaves on either side of each run of them."""
    pages.drop(nodes[:, NODE])
    links = {node: (prev, after) for node, prev, after in nodes[:, [NODE, PREV, NEXT]].tolist()}
    joins = []
    for prev, after in links.values():
        if prev not in links:
            for _ in links:
                if after not in links:
                    break
                after = links[after][1]
            joins += [(prev, NEXT, after), (after, PREV, prev)]
    changes = np.array([join for join in joins if join[0]], np.int64).reshape(-1, 3)
    for group in pages.in_groups(len(changes)):
        node_ids, sides, neighbours = changes[group].T
        frames = pages.load(node_ids, 0)
        pages.nodes[frames, sides] = neighbours
        pages.nodes[frames, DIRTY] = 1


def _merge_with_closest_sibling(pages: Pages, rule: Rule, node_id: int, parent_id: int) -> None:
    siblings = pages.page(parent_id)
    own = np.flatnonzero(siblings[:, ID] == -node_id)  # An earlier merge may have taken it.
    if len(own) and len(siblings) > 1:
        means = features_of(siblings).mean
        gaps = (np.abs(means - means[own[0]]) * rule.metric[1]).clip(max=1e150) ** 2
        others = np.delete(np.arange(len(siblings)), own[0])
        merge_siblings(pages, rule, parent_id, own[0], others[gaps[others].sum(axis=1).argmin()])


def _shrink_root(pages: Pages) -> None:
    head = pages.head
    while head[page_arrays.HEIGHT] > 1 and len(root := pages.page(head[page_arrays.ROOT])) == 1:
        child = -int(root[0, ID])
        pages.drop(head[[page_arrays.ROOT]])
        pages.retire(np.array([-child]))
        head[page_arrays.ROOT] = child
        head[page_arrays.HEIGHT] -= 1


def scale_weights(cells: Floats, factor: float) -> Floats:
    cells[:, WEIGHT] *= factor
    features_of(cells).ssd[:] *= factor
    cells[:, CHANGED] = 1
    return cells


def scale_pages(pages: Pages, factor: float) -> None:
    """Multiply every weight. Every row is written again, even for a factor of 1."""
    node_ids = np.concatenate(pages.levels())
    for group in pages.in_groups(len(node_ids)):
        frames = pages.load(node_ids[group])
        rows = pages.rows_of(frames)
        pages.cells[rows] = scale_weights(pages.cells[rows], factor)
        pages.nodes[frames, DIRTY] = 1
