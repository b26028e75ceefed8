"""An immutable copy of a job's template directory."""

import hashlib
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mesoloop.core.errors import InputChangedError, InputError
from mesoloop.core.expressions import Expression
from mesoloop.core.expressions.templates import PLACEHOLDER
from mesoloop.core.files import use_temporary_path

DESIGN_FILE = "design.json"
MAX_TEMPLATE_BYTES = 20_000_000_000
MAX_TEXT_BYTES = 50_000_000  # A larger file is copied without filling in its placeholders.
MAX_IN_MEMORY_BYTES = 4_000_000  # In total. This content is sent to a worker with each trial.
_NAME_START = re.compile(r" *[A-Za-z_]")


def find_placeholders(text: bytes) -> set[str]:
    """Return the content of each `{{ }}` in `text` that may be an expression of a name."""
    sources = PLACEHOLDER.findall(text.decode(errors="surrogateescape"))
    return {source.strip(" ") for source in sources if any(map(str.isalpha, source)) or "_" in source}


def get_placeholder_names(placeholders: Iterable[str], names: Collection[str]) -> set[str]:
    """Return those of `names` that `placeholders` use. Raise `InputError` for invalid syntax or an unknown name."""
    expressions = [_parse_placeholder(source, names) for source in sorted(placeholders)]
    return {name for expression in expressions if expression for name in expression.names}


def fill_placeholders(text: bytes, values: Mapping[str, Any]) -> bytes:
    """Return `text` with each `{{ expression }}` replaced by its value."""
    expressions = {source: _parse_placeholder(source, values) for source in find_placeholders(text)}
    results = {source: str(expression.evaluate(values)) for source, expression in expressions.items() if expression}
    decoded_text = text.decode(errors="surrogateescape")
    filled_text = PLACEHOLDER.sub(lambda match: results.get(match[1].strip(" "), match[0]), decoded_text)
    return filled_text.encode(errors="surrogateescape")


def _parse_placeholder(source: str, names: Collection[str]) -> Expression | None:
    """Return None for braces that belong to the file's own language, such as `{{1e3, 2}}` or `{{"key": x}}`."""
    if not _NAME_START.match(source):
        try:
            if not Expression(source, names, allow_unknown=True).names:
                return None
        except InputError:
            return None
    return Expression(source, names)


@dataclass(frozen=True)
class TemplateFile:
    """One file of a template. `content` is None if it is too large to hold in memory."""

    source: Path
    mode: int
    content: bytes | None
    placeholders: frozenset[str]
    mentions_design_file: bool

    @classmethod
    def from_path(cls, source: Path, in_memory: bool) -> TemplateFile:
        file_stat = source.stat()
        content = source.read_bytes() if file_stat.st_size < MAX_TEXT_BYTES else b"\0"
        text = b"" if b"\0" in content else content
        placeholders = frozenset(find_placeholders(text))
        mode = stat.S_IMODE(file_stat.st_mode)
        return cls(source, mode, content if in_memory else None, placeholders, DESIGN_FILE.encode() in text)

    @cached_property
    def digest(self) -> bytes:
        """SHA-256 of the content. It is computed on first use, so that `status` does not read large files."""
        return _hash_file(self.source) if self.content is None else hashlib.sha256(self.content).digest()

    def __getstate__(self) -> dict[str, Any]:
        return {"digest": self.digest} | vars(self)

    def write_copy(self, destination: Path, values: Mapping[str, Any], cache_directory: Path) -> None:
        """Write the file to `destination`, with its placeholders replaced by `values`."""
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.unlink(missing_ok=True)
        if self.content is None:
            shutil.copyfile(self._get_cached_copy(cache_directory), destination)
        else:
            destination.write_bytes(self.content)
        if self.placeholders:
            destination.write_bytes(fill_placeholders(destination.read_bytes(), values))
        destination.chmod(self.mode)

    def _get_cached_copy(self, cache_directory: Path) -> Path:
        cached_copy = cache_directory / self.digest.hex()
        if not cached_copy.exists():
            cache_directory.mkdir(parents=True, exist_ok=True)
            with use_temporary_path(cached_copy) as temporary_path:
                if not self.source.is_file() or _hash_file(shutil.copyfile(self.source, temporary_path)) != self.digest:
                    raise InputChangedError(
                        f"template: {self.source} changed before the run had copied it. Run the study again."
                    )
        return cached_copy


def capture_template(root: Path) -> dict[Path, TemplateFile]:
    """Return the files under `root` by relative path, in sorted order."""
    if not root.is_dir():
        raise InputError(f"template: there is no directory {root}.")
    paths = sorted(path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    if any(path.name == "campaign.sqlite" or path == root / "study.toml" for path in paths):
        raise InputError(f"template: {root} holds the study or its results. Give the job a directory of its own.")
    sizes = {path: path.stat().st_size for path in paths}
    if sum(sizes.values()) > MAX_TEMPLATE_BYTES:
        raise InputError(f"template: {root} is past the limit of {MAX_TEMPLATE_BYTES // 10**9} GB.")
    files = {}
    total_bytes = 0
    for path in sorted(paths, key=sizes.__getitem__):
        total_bytes += sizes[path]
        files[path] = TemplateFile.from_path(path, in_memory=total_bytes <= MAX_IN_MEMORY_BYTES)
    return {path.relative_to(root): files[path] for path in paths}


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
