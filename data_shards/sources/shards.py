"""Existing shards: this package's own, and other WebDataset tars, by path, pattern or URL."""

import glob
import gzip
import hashlib
import itertools
import json
import os
import posixpath
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from braceexpand import braceexpand

from data_shards.errors import DataError, log, some_of
from data_shards.file_search import is_image_name, is_litter
from data_shards.layout import Layout, flag
from data_shards.manifest import PackedSet, is_packed
from data_shards.sources.archives import unpacked
from data_shards.sources.download import download_if_changed, shown
from data_shards.sources.headings import matching
from data_shards.sources.labels import number_classes
from data_shards.sources.listing import Concepts, Listing, Member, Source, origin_of, printable
from data_shards.sources.remote_set import fetch_set
from data_shards.sources.typed_tables import cell_text
from data_shards.storage import cache_folder

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_SHARDS = 100_000
_LABEL_SUFFIXES = ("cls", "cls2", "class", "label")
_LABEL_FIELDS = ("label", "cls", "class", "class name", "label name", "category")
_MAX_ANNOTATION_BYTES = 2**20
# The cache answers for tars without reading them, so this must change whenever their labels are read differently.
_READER = "labels-3"


def packed_source(identity: str, folder: Callable[[], Path]) -> Source:
    """A set that `pack` wrote."""
    return Source(identity, lambda: _packed_listing(PackedSet(folder())), packed=folder)


def local_tars(pattern: str, places: Sequence[Path]) -> list[Path]:
    """The files of a brace or `*` pattern, below the first of `places` that has any."""
    names = [os.path.expanduser(name) for name in _expanded(pattern)]  # noqa: PTH111
    for place in places:
        paths = [
            place / found
            for name in names
            for found in (sorted(glob.glob(name, root_dir=place)) if "*" in name else [name])  # noqa: PTH207
        ]
        if any(path.exists() for path in paths):
            if absent := [str(path) for path in paths if not path.is_file()]:
                raise DataError(f"{len(absent)} of the shards of {pattern} are missing, such as {absent[0]}.")
            return paths
    return []


def tar_source(paths: Sequence[Path], layout: Layout, as_folder: Callable[[], Listing] | None = None) -> Source:
    """Local tar files. One that has folders and no labels is an archive, which `as_folder` reads."""

    def read() -> Listing:
        return _tar_listing(paths, origin_of(paths[0].parent), layout, as_folder)

    identity = " ".join([_READER, layout.key, *(str(path.resolve()) for path in paths)])
    return Source(identity, read, lambda: paths, headings=lambda: list(_scan(paths[0], layout).fields))


def url_source(url: str, layout: Layout) -> Source:
    """Tar files at an address with a brace pattern, or a packed set at the address of its folder or manifest."""
    if not re.match(r"https?://", url, re.IGNORECASE):
        raise DataError(f"{url!r}: only http and https addresses are read, and no command is run. Copy the files here.")
    try:
        urls = _expanded(url)
        paths = [urlsplit(one).path for one in urls]
    except ValueError as error:
        raise DataError(f"{url!r} is not a valid address ({error}).") from None
    if len(urls) == 1 and not paths[0].lower().endswith(TAR_SUFFIXES):
        return packed_source(url, lambda: fetch_set(url))

    kept = [_kept_at(one) / _file_name(path) for one, path in zip(urls, paths, strict=True)]

    @cache
    def files() -> list[Path]:
        download_if_changed(urls, kept)
        return kept

    return Source(
        f"{_READER} {layout.key} {_kept_at(url).name} {shown(url)}",
        lambda: _tar_listing(files(), posixpath.dirname(shown(urls[0])), layout),
        files,
        headings=lambda: list(_scan(files()[0], layout).fields),
    )


def _expanded(pattern: str) -> list[str]:
    # braceexpand builds a whole range before it yields, so an absurd one must not reach it.
    too_many = any(abs(int(a) - int(b)) >= MAX_SHARDS for a, b in re.findall(r"([0-9]+)\.\.-?([0-9]+)", pattern))
    try:
        names = [] if too_many else list(itertools.islice(braceexpand(pattern), MAX_SHARDS + 1))
    except ValueError:
        raise DataError(f"{pattern!r} has unbalanced braces. Write a range like shard-{{000..015}}.tar.") from None
    if too_many or len(names) > MAX_SHARDS:
        raise DataError(f"{pattern!r} stands for more than the limit of {MAX_SHARDS:,} shards.")
    return names


def _kept_at(key: str) -> Path:
    return cache_folder() / "downloads" / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:20]


def _file_name(url_path: str) -> str:
    return re.sub(r"[^\w.-]", "_", posixpath.basename(url_path)).lstrip(".")[-100:] or "shard.tar"


def _packed_listing(pack: PackedSet, files: Sequence[str] | None = None) -> Listing:
    manifest, columns = pack.manifest, pack.columns
    # Or packing anew would give damaged images sound checksums.
    pack.verify([shard for shard in manifest.shards if files is None or shard.file in files], indexes=False)
    rows = [row for row in range(len(pack)) if files is None or pack.shard_of(row).file in files]
    images = [
        Member(f"{pack.folder}/{pack.shard_of(row).file}", int(columns["offset"][row]), int(columns["length"][row]))
        for row in rows
    ]
    concepts = Concepts(tuple(manifest.concept_names), tuple(manifest.concept_groups), columns["concepts"][rows])
    names, class_names = [pack.name(row) for row in rows], tuple(manifest.class_names)
    return Listing(manifest.origin, names, images, columns["label"][rows], class_names, concepts, tuple(manifest.notes))


@dataclass
class _Content:
    images: dict[str, Member] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    fields: dict[str, None] = field(default_factory=dict)
    """The keys of the samples' JSON, in order."""


@dataclass(frozen=True)
class _Sample:
    shard: Path
    name: str
    image: Member
    label: str | None


def _tar_listing(
    paths: Sequence[Path], origin: str, layout: Layout, as_folder: Callable[[], Listing] | None = None
) -> Listing:
    folder = paths[0].parent
    if is_packed(folder):  # some of our own shards: their manifest knows the names of classes and concepts
        pack = PackedSet(folder)
        if set(paths) <= {folder / shard.file for shard in pack.manifest.shards}:
            return _packed_listing(pack, [path.name for path in paths])
    samples: list[_Sample] = []
    for path in paths:
        content = _scan(path, layout)
        samples += _samples(path, content)
    bare = [sample for sample in samples if sample.label is None]
    if 0 < len(bare) < len(samples):
        raise DataError(
            f"{bare[0].shard}: the sample {bare[0].name!r} has no label, but others do. Add it; -1 is unknown."
        )
    if as_folder and len(bare) == len(samples) and any("/" in sample.name for sample in samples):
        return as_folder()
    if bare and layout.label_column != ():
        choice = f" If one of {some_of(content.fields)} is the class, give {flag('label_column')}." * bool(
            content.fields
        )
        log.warning("%s has no .cls or .json labels, so its images are unlabelled.%s", origin, choice)
    labels, class_names = number_classes([sample.label or "" for sample in samples], origin, layout.odd_classes)
    names = [printable(f"{sample.shard.name}/{sample.name}") for sample in samples]
    return Listing(origin, names, [sample.image for sample in samples], labels, class_names, Concepts.none(len(names)))


def _samples(path: Path, content: _Content) -> Iterator[_Sample]:
    """Pairs images with labels by key, wherever in the tar they lie."""
    images, labels = content.images, content.labels
    used: dict[str, str] = {}
    for name, image in images.items():
        folder, _, file = name.rpartition("/")
        key = next(
            (k for k in (name.rpartition(".")[0], posixpath.join(folder, file.split(".")[0])) if k in labels), None
        )
        if key is not None and used.setdefault(key, name) != name:
            raise DataError(f"{path}: the sample {key!r} has two images, {used[key]!r} and {name!r}. Keep one.")
        yield _Sample(path, name, image, None if key is None else labels[key])
    if orphans := [key for key in labels if key not in used]:
        raise DataError(f"{path}: the sample {orphans[0]!r} has a label but no image. Write each sample whole.")


def _scan(path: Path, layout: Layout) -> _Content:
    try:
        return _content(path, _uncompressed(path), layout)
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise DataError(f"{path} is truncated or is not a tar file ({cause}). Get a whole copy.") from None


def _content(path: Path, plain: Path, layout: Layout) -> _Content:
    content = _Content()
    images, labels = content.images, content.labels
    chosen: dict[str, str] = {}
    with plain.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            name = posixpath.normpath(member.name)
            if name.startswith(("/", "../")):
                raise DataError(f"{path}: {member.name!r} leaves the data folder. Write the shard with relative names.")
            if not member.isfile() or any(map(is_litter, name.split("/"))):
                continue
            key, _, suffix = name.rpartition(".")
            if is_image_name(name):
                if name in images:
                    raise DataError(f"{path} holds {name!r} twice. Give each sample its own key.")
                images[name] = Member(str(plain), member.offset_data, member.size)
            elif suffix in (*_LABEL_SUFFIXES, "json") and member.size <= _MAX_ANNOTATION_BYTES:
                fields = _fields(os.pread(file.fileno(), member.size, member.offset_data), suffix, path, name)
                content.fields |= dict.fromkeys(filter(None, fields))
                if (named := _field_among(tuple(fields), tuple(layout.names("label_column")))) is not None:
                    chosen[key] = fields[named]
                elif "" in fields:
                    labels[key] = fields[""]
                elif (usual := _field_among(tuple(fields), _LABEL_FIELDS)) is not None:
                    labels.setdefault(key, fields[usual])
        # tarfile stops without a word at a cut between two members; a whole tar ends in a block of zeros.
        if os.pread(file.fileno(), tarfile.BLOCKSIZE, tar.offset) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")
    content.labels = {} if layout.label_column == () else chosen or labels
    return content


@lru_cache(maxsize=256)
def _field_among(fields: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    return next((fields[i] for name in names for i in matching(fields, [name])), None)


def _fields(data: bytes, suffix: str, path: Path, name: str) -> dict[str, str]:
    """The plain values of a JSON member, or a label member's text under no name."""
    try:
        if suffix != "json":
            if not (text := data.decode().strip()).isprintable():
                raise ValueError("not text")
            return {"": text}
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: cannot read {name!r} ({error}). Write labels as text.") from None
    items = fields.items() if isinstance(fields, dict) else ()
    return {key: cell_text(value) for key, value in items if key and not isinstance(value, list | dict)}


def _uncompressed(path: Path) -> Path:
    """Images are read by offset, so a compressed tar is unpacked into the cache."""
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return path.absolute()

    def unpack(folder: Path) -> None:
        with gzip.open(path) as source, (folder / "plain.tar").open("wb") as target:
            try:
                shutil.copyfileobj(source, target)
            except gzip.BadGzipFile as error:  # an OSError, which must not pass for a full disk
                raise EOFError(error) from None

    return unpacked(path, unpack) / "plain.tar"
