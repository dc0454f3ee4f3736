"""A model's architecture and its source, as planning takes them."""

from colibri_py.models.families import build
from colibri_py.weights.config import Config
from colibri_py.weights.sources.config_only import ConfigSource
from colibri_py.weights.sources.folder import FolderSource
from colibri_py.weights.sources.shards import Checkpoint


def from_files(folder, checkpoint=None):
    source = FolderSource(Config.read(folder), checkpoint or Checkpoint(folder))
    return build(source), source


def from_config(folder):
    source = ConfigSource(Config.read(folder))
    return build(source), source
