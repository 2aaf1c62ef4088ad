"""Whether the folders of a tree can be classes, or are splits, domains, shards or patients."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from data_shards.errors import DataError, some_of
from data_shards.names import in_natural_order, loose

SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(ing|id|idation|uation)?(set)?(?![a-z])", re.IGNORECASE)
# In shape, `patient_4` and `grade_4` are alike. Only the word tells that it numbers no classes.
_NUMBERED_GROUP = re.compile(
    r"(.*[\W_])?(patient|subject|case|study|slide|session|video|fold|split|batch|part|shard|chunk|images)[\W_]*\d+",
    re.IGNORECASE,
)
_MANY_FOLDERS = 20


def check_shape(folder: Path, names: Sequence[str]) -> None:
    """Refuses first-level folders that have another reading than as classes."""
    inside: dict[str, list[str]] = defaultdict(list)
    for name in names:
        top, _, rest = name.partition("/")
        inside[top].append(rest)
    tops = in_natural_order(inside)
    largest = folder / max(tops, key=lambda top: len(inside[top]))
    if_classes = f"If they are classes, write {folder}:folders"
    if repeated := _repeated_below(inside):
        raise DataError(
            f"{folder} holds the splits {some_of(tops)}, not classes: {some_of(repeated)} recur inside them. Give one "
            f"of them, such as {largest}, or several as domains. {if_classes}."
        )
    splits = [match[1].casefold() for top in tops if (match := SPLIT_WORD.search(top))]
    if len(splits) == len(tops) or len({top.casefold() for top in tops if SPLIT_WORD.fullmatch(top)}) > 1:
        raise DataError(
            f"{folder} holds the splits {some_of(tops)}, not classes. Give one of them, such as {largest}. "
            f"{if_classes}."
        )
    are_single = len(tops) >= _MANY_FOLDERS and len(tops) == len(names)
    if are_single or all(map(_NUMBERED_GROUP.match, tops)) or _count_their_files(inside):
        raise DataError(
            f"{folder} holds {some_of(tops, 3)}, which look like patients or batches, not classes. Give a table that "
            f"labels the images, or write {folder}:unlabelled. {if_classes}."
        )


def _repeated_below(inside: dict[str, list[str]]) -> list[str]:
    """The folders that most first-level folders with a choice of them have in common. These would be the classes."""
    below = [forks for rests in inside.values() if len(forks := _first_fork(rests)) > 1]
    counts = Counter(name for forks in below for name in forks)
    repeating = sum(2 * sum(counts[name] > 1 for name in forks) > len(forks) for forks in below)
    return sorted(name for name, count in counts.items() if count > 1) if 2 * repeating > len(below) else []


def _first_fork(rests: Sequence[str]) -> set[str]:
    """The folders at the first level that has several."""
    paths = {tuple(path.split("/")) for path in {rest.rpartition("/")[0] for rest in rests} if path}
    for depth in range(max(map(len, paths), default=0)):
        if len(forks := {loose(path[depth]) for path in paths if len(path) > depth}) > 1:
            return forks
    return set()


def _count_their_files(inside: dict[str, list[str]]) -> bool:
    """Whether each folder is where its files' running numbers begin, as 00001/000010007.jpg or 02000/02007.png."""
    stems = {top: [rest.rpartition(".")[0] for rest in rests] for top, rests in inside.items()}
    if not all(len(top) > 3 and top.isdecimal() and all(map(str.isdecimal, own)) for top, own in stems.items()):
        return False
    return all(min(own) == top or all(stem.startswith(top) for stem in own) for top, own in stems.items())
