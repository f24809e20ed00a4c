"""Values for inputs that tell an operator what shape to make: axes, sizes, scales, pads and the like.

Where the model declares the shape that comes out, they are worked out from it.
"""

import numpy as np

from ep_context import attributes
from ep_context.compile.inputs.values import Array, Slot


def axes(slot: Slot) -> Array:
    """Return the axes that the node works on, in some cases counted from the end."""
    chosen, rank = np.array(_axes(slot, slot.count)), _rank(slot)
    return chosen if slot.is_plain else chosen - rank * slot.random.integers(0, 2)


def shape(slot: Slot) -> Array:
    """Return the shape that a `Reshape`, `Expand`, `Resize` or similar node is to make."""
    node, before = slot.use.node, slot.input_shape()
    if node.op_type in ("Resize", "CenterCropPad"):
        sizes = np.array([_sizes(slot, axis)[1] for axis in _axes(slot, slot.count)])
        # Sizes that already have the image's proportions would not show whether those are kept.
        slack = {"not_larger": 1, "not_smaller": -1}.get(attributes.text(node, "keep_aspect_ratio_policy"), 0)
        sizes[slot.random.integers(slot.count)] += slack
        return sizes
    after = slot.shape_of(node.output[0])
    if node.op_type == "AffineGrid":
        after = [after[0], 1, *after[1:-1]]
    sizes = np.array([size if size is not None else 0 for size in ([None] * slot.count + after)[-slot.count :]])
    is_known = None not in after and len(after) >= slot.count
    if node.op_type == "Reshape" and not is_known:
        sizes = np.maximum(sizes, 1)
        sizes[slot.random.integers(slot.count)] = -1
    elif node.op_type == "Reshape" and not slot.is_plain:
        axis = slot.random.integers(slot.count)
        sizes[axis] = 0 if before[axis : axis + 1] == [sizes[axis]] and slot.flag else -1
    elif not is_known:
        kept = ([1] * slot.count + before)[-slot.count :] if node.op_type == "Expand" else [1] * slot.count
        sizes = np.array([size if size > 1 else slot.random.integers(1, 4) for size in kept])
    return sizes


def factors(slot: Slot) -> Array:
    """Return a `Resize`'s scales or a `Tile`'s repeats."""
    sizes = [_sizes(slot, axis) for axis in _axes(slot, slot.count)]
    # A scale that leaves a remainder samples other places than the sizes alone would give.
    spare = 0.4 if slot.dtype.kind == "f" and not slot.is_plain and slot.flag else 0.0
    return np.array([1 if a == b else (b + (spare or (1e-4 if b % a else 0))) / a for a, b in sizes])


def pads(slot: Slot) -> Array:
    """Return what a `Pad` adds before and after each axis."""
    added = np.array([after - before for before, after in (_sizes(slot, a) for a in _axes(slot, slot.count // 2))])
    first = np.rint(added * slot.random.random(added.shape))
    if not slot.is_plain:
        shifts = slot.random.integers(-1, 2, added.shape)  # cut at one end, and add at the other
        first += np.where(added != 0, shifts, 0)
    return np.concatenate([first, added - first])


def window(slot: Slot) -> Array:
    """Return the starts, the ends or the steps of a `Slice`."""
    random, node, found = np.random.default_rng(slot.node_seed), slot.use.node, []
    has_steps = len(node.input) > 4 and node.input[4] and not slot.is_weight(node.input[4])
    for axis in _axes(slot, slot.count):
        before, after = slot.input_shape()[axis], slot.shape_of(node.output[0])[axis : axis + 1] or [None]
        taken = int(random.integers(1, before + 1)) if after[0] is None else after[0]
        step = int(random.integers(1, (before - 1) // max(taken - 1, 1) + 1)) if has_steps and before > 1 else 1
        span = max((taken - 1) * step + 1, 0)
        start = int(random.integers(0, before - span + 1))
        end = start + span
        if has_steps and not slot.is_plain and random.random() < 0.5:
            start, end, step = end - 1, start - 1 if start else -before - 1, -step
        elif not slot.is_plain and taken:
            start, end = start - before, end - before if end < before else 1000 + before
        found.append({"starts": start, "ends": end, "steps": step}[slot.use.formal])
    return np.array(found)


def parts(slot: Slot) -> Array:
    """Return the sizes of a `Split`'s outputs."""
    node = slot.use.node
    axis = attributes.integer(node, "axis", 0)
    declared = [sizes[axis] if sizes else None for sizes in map(slot.shape_of, node.output)]
    if len(declared) == slot.count and None not in declared:
        return np.array(declared)
    return np.array([len(part) for part in np.array_split(range(slot.input_shape()[axis]), slot.count)])


def output_size(slot: Slot) -> Array:
    """Return how many values a `TopK` keeps, or how wide a `OneHot` is."""
    node = slot.use.node
    declared = slot.shape_of(node.output[0])
    return np.array((declared[attributes.integer(node, "axis", -1)] if declared else None) or 2)


def range_bound(slot: Slot) -> Array:
    """Return the start, the limit or the step of a `Range`."""
    random, node = np.random.default_rng(slot.node_seed), slot.use.node
    number = (slot.shape_of(node.output[0]) or [None])[0] or 5
    start = 0 if slot.is_weight(node.input[0]) else random.integers(0, 9)
    delta = 1 if slot.is_weight(node.input[2]) else random.choice([1, 2] if slot.is_plain else [-3, -1, 2])
    return np.array({"start": start, "limit": start + number * delta, "delta": delta}[slot.use.formal])


def region(slot: Slot) -> Array:
    """Return the part of an image that a `Resize` crops."""
    is_spatial = np.arange(slot.count // 2)[::-1] < 2
    starts, ends = np.where(is_spatial, slot.random.integers(0, 4, (2, slot.count // 2)) / 8, 0)
    return np.concatenate([starts, 1 - ends if slot.is_plain else 1 + ends])


def _rank(slot: Slot) -> int:
    return len(slot.input_shape()) + (slot.count if slot.use.node.op_type == "Unsqueeze" else 0)


def _axes(slot: Slot, number: int) -> list[int]:
    """Return the axes that the node works on. Where they are an input too, all inputs agree on them."""
    node, rank = slot.use.node, _rank(slot)
    if listed := attributes.find(node, "axes"):
        return [axis % rank for axis in listed.ints]
    if number == rank and (slot.role.name != "axes" or node.op_type in ("Pad", "Slice")):
        return list(range(rank))
    before, after = slot.input_shape(), slot.shape_of(node.output[0])
    changed = [len(after) == len(before) and after[axis] not in (None, before[axis]) for axis in range(rank)]
    order = np.random.default_rng(slot.node_seed).permutation(rank).tolist()
    return sorted(sorted(order, key=lambda axis: not changed[axis])[:number])


def _sizes(slot: Slot, axis: int) -> tuple[int, int]:
    """Return an axis's size before and after the node. If the model does not say, the last two axes grow."""
    shape, declared = slot.input_shape(), slot.shape_of(slot.use.node.output[0])
    after = declared[axis] if len(declared) == len(shape) else None
    if after is None:
        is_spatial = axis >= max(len(shape) - 2, 2 if len(shape) > 2 else 0)
        after = shape[axis] * (2 if slot.is_plain else 3) if is_spatial else shape[axis]
    return shape[axis], after
