"""Where a folder keeps its chat templates. The places and their order are transformers'."""

from dataclasses import dataclass
from pathlib import Path

from colibri_py.errors import CheckpointError
from colibri_py.files import is_present, read_file, read_json
from colibri_py.text.tokenizers.config import TokenizerConfig

TEMPLATE_FILE = "chat_template.jinja"
DEFAULT, TOOL_USE = "default", "tool_use"  # the second serves requests that offer tools

_NAMED_FOLDER = "additional_chat_templates"
_PROCESSOR_FILE = "chat_template.json"


@dataclass(frozen=True)
class TemplateSource:
    text: str
    path: Path


def find_templates(folder: Path, config: TokenizerConfig) -> dict[str, TemplateSource]:
    """The default template and the one for tools, as far as the folder has them."""
    if not config.has_folder:
        return _listed(config.settings.get("chat_template"), config.path)
    files = [(DEFAULT, folder / TEMPLATE_FILE)]
    files += [(name, folder / _NAMED_FOLDER / f"{name}.jinja") for name in (DEFAULT, TOOL_USE)]
    found = {name: _read(path) for name, path in files if is_present(path)}
    if DEFAULT in found:
        return found
    listed = _listed(config.settings.get("chat_template"), config.path)
    if not listed and is_present(path := folder / _PROCESSOR_FILE):
        listed = _listed(read_json(path).get("chat_template"), path)
    return listed | found


def _read(path: Path) -> TemplateSource:
    try:
        return TemplateSource(read_file(path).decode(), path)
    except UnicodeDecodeError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def _listed(setting: object, path: Path) -> dict[str, TemplateSource]:
    if isinstance(setting, str | None):
        return {DEFAULT: TemplateSource(setting, path)} if setting else {}
    if isinstance(setting, dict):
        setting = [{"name": name, "template": text} for name, text in setting.items()]
    found = {}
    for entry in setting if isinstance(setting, list) else []:
        match entry:
            case {"name": "default" | "tool_use" as name, "template": str(text)}:
                found[name] = TemplateSource(text, path)
    if not found:
        raise CheckpointError(
            f"{path}: chat_template must be a template, or a list with one named 'default'"
        )
    return found
