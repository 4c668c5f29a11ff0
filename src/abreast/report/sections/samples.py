"""Text that the runs logged, by name and step."""

from dataclasses import dataclass

from abreast.report import wording
from abreast.report.limits import MOST_TEXT_NAMES, Limits
from abreast.report.reading.story import Story
from abreast.report.thinning import evenly


@dataclass(frozen=True)
class Samples:
    by_name: dict[str, dict[int, list[tuple[int, str]]]]
    """For each run's key, its steps and texts."""
    notes: list[str]


def samples(stories: list[Story], limits: Limits) -> Samples:
    names = list(dict.fromkeys(name for story in stories for name in story.history.texts))
    by_name: dict[str, dict[int, list[tuple[int, str]]]] = {}
    logged = shown = 0
    any_cut = False
    for name in names[:MOST_TEXT_NAMES]:
        for story in stories:
            if texts := story.history.texts.get(name):
                chosen = evenly(texts.kept, limits.samples)
                brief = [(step, wording.text(text, limits.text_characters)) for step, text in chosen]
                by_name.setdefault(name, {})[story.key] = brief
                logged, shown = logged + texts.count, shown + len(chosen)
                any_cut |= any(len(text) > limits.text_characters for _, text in chosen)
    notes = []
    if shown < logged:
        notes.append(f"{shown:,} of {logged:,} samples are shown, evenly spread.")
    if any_cut:
        notes.append(f"Samples are cut to {limits.text_characters:,} characters.")
    if left_out := set(names[MOST_TEXT_NAMES:]).union(*(story.history.texts_left_out for story in stories)):
        notes.append(f"Left out, beyond the first {MOST_TEXT_NAMES} names: {wording.some(sorted(left_out))}.")
    return Samples(by_name, notes)
