"""Printing the plan. Its counts are taken from the final samples, so they cannot be out of date."""

from fastload.converters.samples import Samples
from fastload.terminal import counted, examples

_MOST_MEANINGS = 16


def describe(samples: Samples, name: object, wants_labels: bool, is_only_some: bool = False) -> list[str]:
    """With `is_only_some`, the splits hold just the images that this conversion takes of the source."""
    plan, splits = samples.plan, "; ".join(_describe_split(samples, split) for split in samples.splits)
    lines = [f"Read {name} as {plan.layout}. {'To convert here: ' if is_only_some else ''}{splits}."]
    lines += [f"  {meaning}" for meaning in plan.meanings[:_MOST_MEANINGS]]
    if len(plan.meanings) > _MOST_MEANINGS:
        lines.append(f"  And {len(plan.meanings) - _MOST_MEANINGS:,} more tables and lists.")
    if plan.unused:
        lines.append(f"Left unused: {examples(plan.unused, 8)}.")
    return lines + (_on_labels(samples, is_only_some) if wants_labels else [])


def _describe_split(samples: Samples, split: str) -> str:
    items, origins = samples.splits[split], samples.plan.label_origins
    if split not in origins or not items:
        return f"{split}: {counted(len(items), 'image')}"
    is_labelled = any(item.label is not None for item in items)
    return f"{split}: {counted(len(items), 'image')}, {f'labels from {origins[split]}' if is_labelled else 'no labels'}"


def _on_labels(samples: Samples, is_only_some: bool) -> list[str]:
    items = [item for split in samples.plan.label_origins for item in samples.splits.get(split, ())]
    labels, lines = {item.label for item in items}, []
    if samples.classes and None in labels:
        unlabelled = [item.name for item in items if item.label is None]
        lines.append(
            f"{counted(len(unlabelled), 'image has no class, and gets', 'images have no class, and get')} the label "
            f"-1: {examples(unlabelled)}."
        )
    if items and not is_only_some and (empty := [name for name in samples.classes if name not in labels]):
        lines.append(f"Classes without an image, which keep their numbers: {examples(empty)}.")
    return lines
