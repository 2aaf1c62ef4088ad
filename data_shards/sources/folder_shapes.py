"""Whether the folders of a tree can be classes, or are splits, domains, shards, patients, days or kinds of image."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

from data_shards.errors import DataError, some_of
from data_shards.names import in_natural_order, loose
from data_shards.sources.companions import Pairs, are_derived

SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|test|val|dev|eval|h[eo]ld[ _-]?out)(ing|id|idation|uation)?(set)?(?![a-z])", re.IGNORECASE
)
# In shape, `patient_4` and `grade_4` are alike. Only the word tells that it numbers no classes.
_NUMBERED_GROUP = re.compile(
    r"(.*[\W_])?(patient|subject|case|study|slide|session|video|fold|split|batch|part|shard|chunk|images)[\W_]*\d+",
    re.IGNORECASE,
)
# So are `sub-01` and `class_01`, or a WordNet code.
_NUMBERED_CLASS = re.compile(
    r"(.*[\W_])?(c|cls|class[a-z]*|cat|category|label|type|grade|level|stage|score|age)[\W_]*\d+|n\d{8}", re.IGNORECASE
)
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_DATE = re.compile(
    rf"(?<!\d)({_YEAR}[ ._-]?{_MONTH}[ ._-]?{_DAY}|{_YEAR}[._-]{_MONTH}|\d\d?[._-]\d\d?[._-]{_YEAR})(?!\d)"
)
_NUMBER = re.compile(r"[0-9]{1,18}")
CAMERA_FOLDER = "dcim"
_MANY_FOLDERS = 20
_MOST_KINDS = 6
_NEARLY_ALL = 0.9


def check_shape(folder: Path, names: Sequence[str]) -> None:
    """Refuses first-level folders that have another reading than as classes."""
    inside: dict[str, list[str]] = defaultdict(list)
    for name in names:
        top, _, rest = name.partition("/")
        inside[top].append(rest)
    tops = in_natural_order(inside)
    forking = _only_one_that_forks(inside)
    main = folder / (forking or max(tops, key=lambda top: len(inside[top])))
    if_classes = f"If they are classes, write {folder}:folders"
    if repeated := _repeated_below(inside):
        raise DataError(
            f"{folder} holds the splits {some_of(tops)}, not classes: {some_of(repeated)} recur inside them. Give one "
            f"of them, such as {main}, or several as domains. {if_classes}."
        )
    splits = [match[1].casefold() for top in tops if (match := SPLIT_WORD.search(top))]
    if len(splits) == len(tops) or len({top.casefold() for top in tops if SPLIT_WORD.fullmatch(top)}) > 1:
        raise DataError(
            f"{folder} holds the splits {some_of(tops)}, not classes. Give one of them, such as {main}. {if_classes}."
        )
    if forking:
        raise DataError(
            f"{folder} may hold the splits {some_of(tops)}, not classes: only {forking!r} has folders of its own, "
            f"{some_of(sorted(_first_fork(inside[forking])), 3)}. Give one split, such as {main}. "
            f"{if_classes}."
        )
    are_single = len(tops) >= _MANY_FOLDERS and len(tops) == len(names)
    are_series = folder.name.casefold() == CAMERA_FOLDER or _are_dates(tops) or _are_serial_numbers(tops)
    if are_single or are_series or all(map(_NUMBERED_GROUP.match, tops)) or _count_their_files(inside):
        raise DataError(
            f"{folder} holds {some_of(tops, 3)}, which look like patients or batches, not classes. Give a table that "
            f"labels the images, or write {folder}:unlabelled. {if_classes}."
        )
    if derived := _derived_folders(folder, inside):
        pictures = next(top for top in tops if top not in derived)
        raise DataError(
            f"{folder}: the files of {some_of(derived)} pair up with those of {pictures!r} and are plainer or smaller, "
            f"like masks, depth maps or thumbnails. Give {folder / pictures}, or a table that labels the images. "
            f"{if_classes}."
        )


def _only_one_that_forks(inside: dict[str, list[str]]) -> str | None:
    """A labelled split beside flat ones. Among several classes, one that has sorts of its own holds few images."""
    forking = [top for top, rests in inside.items() if len(_first_fork(rests)) > 1]
    if len(forking) != 1 or not all("/" in rest for rest in inside[forking[0]]):
        return None
    is_main = len(inside) == 2 or 2 * len(inside[forking[0]]) >= sum(map(len, inside.values()))
    return forking[0] if is_main else None


def _are_dates(tops: Sequence[str]) -> bool:
    """Whether the names differ only in their dates or times. `cat_2024-03-01` beside `dog_2024-03-01` is a class."""
    return all(map(_DATE.match, tops)) or (all(map(_DATE.search, tops)) and _have_one_stem(tops))


def _have_one_stem(tops: Sequence[str]) -> bool:
    return len({_NUMBER.sub("0", top).casefold() for top in tops}) == 1


def _are_serial_numbers(tops: Sequence[str]) -> bool:
    """One stem with a padded number, as P007, or with a long one that counts up, as 100CANON. Not so A320 or 05mm."""
    if len(tops) < 3 or not _have_one_stem(tops) or not any(map(str.isalpha, tops[0])):
        return False
    if _NUMBERED_CLASS.fullmatch(tops[0]):
        return False
    for digits in zip(*map(_NUMBER.findall, tops), strict=False):
        numbers = set(map(int, digits))
        is_padded = tops[0][0].isalpha() and any(len(one) > 1 and one[0] == "0" for one in digits)
        counts_up = min(map(len, digits)) > 2 and max(numbers) - min(numbers) < len(numbers) == len(tops)
        if len(numbers) > 1 and (is_padded or counts_up):
            return True
    return False


def _derived_folders(folder: Path, inside: dict[str, list[str]]) -> list[str]:
    """The folders that hold a companion for each image of another, if at least half do. One grey class is a class."""
    derived: set[str] = set()
    for one, other in permutations(inside, 2) if len(inside) <= _MOST_KINDS else ():
        if one not in derived and (pairs := _paired(inside, one, other)) and are_derived(folder, pairs):
            derived.add(one)
    return sorted(derived) if len(derived) < len(inside) <= 2 * len(derived) else []


def _paired(inside: dict[str, list[str]], one: str, other: str) -> Pairs:
    """Nearly all files of two folders, matched by name, or else by their first or last number."""
    fewest, most = sorted((len(inside[one]), len(inside[other])))
    if fewest < max(2, _NEARLY_ALL * most):
        return []
    for key in map(re.compile, (r"(.*)\.", r"(\d+)[^/]*$", r"(\d+)[^\d/]*\.\w+$")):
        own, others = (
            {match[1]: f"{top}/{rest}" for rest in inside[top] if (match := key.search(rest))} for top in (one, other)
        )
        if len(pairs := [(name, others[k]) for k, name in own.items() if k in others]) >= _NEARLY_ALL * most:
            return pairs
    return []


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
