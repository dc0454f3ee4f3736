"""Which of the GGUF files of a folder or a repository are models, and which one a name means.

Only the files' names count, so that a repository can be judged by its listing.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from colibri_py.errors import CheckpointError

_FILE = re.compile(r"(?is)(?P<stem>.+?)(?:-(?P<part>\d{5})-of-(?P<parts>\d{5}))?\.gguf")
_TYPE = re.compile(
    r"(?i)(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|B?FP?(?:16|32)|MXFP4(?:_MOE)?)"
    r"(?![a-z0-9])"
)
_SPECULATORS = {"mtp", "draft", "eagle3", "dflash"}  # they guess tokens for a model
_MOST_LISTED = 60


@dataclass(frozen=True)
class Quantization:
    """One GGUF model.

    Attributes:
        name: What selects it after a colon: its type, such as Q4_K_M, if no other has the same.
        files: Each of its parts, first to last, even one that is missing.
        size: Bytes, of the parts that are there.
    """

    name: str
    files: tuple[str, ...]
    size: int

    @property
    def stem(self) -> str:
        return stem_of(PurePosixPath(self.files[0]).name)


def stem_of(file: str) -> str:
    """The name without ".gguf" and the part's number."""
    match = _FILE.fullmatch(file)
    return match["stem"] if match else file


def parts_of(file: str) -> tuple[str, ...]:
    """All the files of a split set, given any of them."""
    match = _FILE.fullmatch(file)
    if not match or not match["part"] or not 0 < int(match["part"]) <= int(match["parts"]):
        return (file,)
    before, after = file[: match.start("part")], file[match.end("part") :]
    return tuple(f"{before}{part:05}{after}" for part in range(1, int(match["parts"]) + 1))


def sizes_in(folder: Path) -> dict[str, int]:
    """A folder's GGUF files. Large models keep each quantization in a folder of its own."""
    sizes = {}
    for pattern in "*.[gG][gG][uU][fF]", "*/*.[gG][gG][uU][fF]":
        for path in folder.glob(pattern):
            name = path.relative_to(folder).as_posix()
            sizes[name] = 0
            with suppress(OSError):  # a broken link, which is reported if it is chosen
                sizes[name] = path.stat().st_size
    return sizes


def is_only_gguf(files: Iterable[str]) -> bool:
    suffixes = {PurePosixPath(file).suffix.lower() for file in files}
    return ".gguf" in suffixes and ".safetensors" not in suffixes


def quantizations(sizes: Mapping[str, int]) -> list[Quantization]:
    """The models among these files, smallest first."""
    models = [found for found in _sets(sizes) if not _is_side_file(found)]
    # Within a name, "MTP" may also mean a model that has such layers.
    models = [model for model in models if _SPECULATORS.isdisjoint(_words(model.stem))] or models
    for longer_name in (lambda model: model.stem, lambda model: stem_of(model.files[0])):
        uses = Counter(model.name.casefold() for model in models)
        models = [
            replace(model, name=longer_name(model)) if uses[model.name.casefold()] > 1 else model
            for model in models
        ]
    return sorted(models, key=lambda model: (model.size, model.name))


def matching(sizes: Mapping[str, int], wanted: str | None) -> list[Quantization]:
    """By its file's name, else by its type, else by the end of its name: Q4_K_XL for UD-Q4_K_XL."""
    models = quantizations(sizes)
    if wanted is None:
        return models
    wanted = stem_of(wanted).casefold()
    endings = f"-{wanted}", f".{wanted}"
    return (
        [model for model in models if wanted == model.name.casefold()]
        or [found for found in _sets(sizes) if wanted == stem_of(found.files[0]).casefold()]
        or [model for model in models if wanted == _type_of(model.files[0]).casefold()]
        or [model for model in models if f"-{model.stem}".casefold().endswith(endings)]
    )


def choose(source: object, sizes: Mapping[str, int], wanted: str | None) -> Quantization:
    """The one model that `wanted` names, or the only one. `source` is the folder or repository."""
    found = matching(sizes, wanted)
    if len(found) == 1:
        return found[0]
    if found:
        which = "" if wanted is None else f" that match {wanted}"
        raise _ask_for_one(f"{source} has several GGUF models{which}", source, found)
    if models := quantizations(sizes):
        raise _ask_for_one(f"{source} has no quantization {wanted}", source, models)
    if others := _sets(sizes):
        raise CheckpointError(
            f"{source} has no GGUF model: {others[0].files[0]} is a projector, a draft model or "
            "an importance matrix, which only goes with one"
        )
    raise CheckpointError(f"{source} has no GGUF files: leave out :{wanted}")


def _ask_for_one(fault: str, source: object, models: Sequence[Quantization]) -> CheckpointError:
    listed = [f"{model.name} ({_size(model.size)})" for model in models[:_MOST_LISTED]]
    if len(models) > _MOST_LISTED:
        listed.append(f"and {len(models) - _MOST_LISTED:,} more")
    example = next((model for model in models if "Q4_K" in model.name.upper()), models[0])
    return CheckpointError(
        f"{fault}: name one, as in {source}:{example.name}. It has {', '.join(listed)}"
    )


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _sets(sizes: Mapping[str, int]) -> list[Quantization]:
    found: list[Quantization] = []
    seen: set[str] = set()
    for file in sorted(sizes):
        is_hidden = any(part[:1] in ("", ".") for part in file.split("/"))  # as macOS's "._NAME"
        if _FILE.fullmatch(file) and not is_hidden and file not in seen:
            files = parts_of(file)
            seen.update(files)
            found.append(Quantization(_type_of(file), files, sum(sizes.get(f, 0) for f in files)))
    return found


def _type_of(file: str) -> str:
    """The last in its name, else in its folder's. Without one, the name itself."""
    types: list[str] = _TYPE.findall(stem_of(file))
    return types[-1] if types else stem_of(PurePosixPath(file).name)


def _is_side_file(found: Quantization) -> bool:
    words = _words(found.stem)
    folders = PurePosixPath(found.files[0].casefold()).parent.parts
    return (
        "mmproj" in words
        or ("imatrix" in words and not _TYPE.search(found.stem))  # else it was made with one
        or not _SPECULATORS.isdisjoint([words[0], *folders])
    )


def _words(stem: str) -> list[str]:
    return re.split(r"[-._ ]", stem.casefold())
