"""The fuzz targets by name. Only `__main__` needs atheris."""

from tests.fuzz import files, replies, requests

TARGETS = {
    "safetensors": files.SafetensorsHeader,
    "gguf": files.GgufFile,
    "container": files.ContainerMetadata,
    "config": files.ModelConfig,
    "tiktoken": files.TiktokenVocabulary,
    "snapshot": files.Snapshot,
    "conversation": files.SavedConversation,
    "xtml": replies.XtmlReply,
    "template": replies.TemplateReply,
    "requests": requests.RequestBody,
}
