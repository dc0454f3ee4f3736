"""The bytes of a model that a token reads, and those that are kept on disk once quantized."""

from dataclasses import replace

from colibri_py.memory.plan import Plan
from colibri_py.models.families import Architecture
from colibri_py.tools.forecast.cluster import Routing
from colibri_py.tools.forecast.estimate import TokenWork
from colibri_py.weights.layouts import AS_STORED, lay_out
from colibri_py.weights.manifest import Manifest
from colibri_py.weights.share import COMPARED_EXPERT, Share
from colibri_py.weights.source import Source
from colibri_py.weights.sources.container import CONFIG_KEY


def token_work(model: Architecture, source: Source, plan: Plan) -> TokenWork:
    matrices, experts, _ = lay_out(model.manifest, source, plan.bits)
    shared = sum(matrices[entry].size for entry in model.manifest.shared_experts)
    # A token takes one row of the embedding, unless that is the head as well.
    embedding, head = model.network.vocabulary.embedding, model.network.vocabulary.head
    unread = 0 if embedding is head else matrices[embedding].size
    return TokenWork(
        serial_bytes=plan.trunk_bytes - unread - shared,
        shared_bytes=shared,
        routed_bytes=sum(entry.top_k * group.size for entry, group in experts.items()),
        routed_experts=sum(entry.top_k for entry in experts),
        all_experts=sum(entry.count for entry in experts),
    )


def routing_of(manifest: Manifest) -> Routing:
    return Routing(len(manifest.experts), manifest.experts[0].parts(0).gate.cols)


def disk_of_shares(
    manifest: Manifest, source: Source, bits: int, model_bytes: int, shares: list[Share]
) -> list[tuple[int, int]]:
    """For each machine, the bytes of its share and of the weights that it prepares from that."""
    groups = lay_out(manifest, source, AS_STORED).experts.values()
    expert_bytes = sum(group.count * group.size for group in groups)
    of_trunk = prepared_bytes(replace(manifest, experts=[]), source, bits)
    of_experts = prepared_bytes(manifest, source, bits) - of_trunk
    sizes = []
    for machine, share in enumerate(shares):
        ids = share.experts
        held = sum(len({COMPARED_EXPERT, *ids(group.count)}) * group.size for group in groups)
        download = held + (model_bytes - expert_bytes if share.number == 1 else 0)
        sizes.append((download, of_experts * held // expert_bytes + (0 if machine else of_trunk)))
    return sizes


def prepared_bytes(manifest: Manifest, source: Source, bits: int) -> int:
    """The matrices that `bits` makes smaller than they are stored. A container needs none."""
    if bits >= AS_STORED or source.config.has(CONFIG_KEY):
        return 0

    def sizes(at: int) -> list[int]:
        matrices, experts, _ = lay_out(manifest, source, at)
        trunk = [held.size for held in matrices.values()]
        return trunk + [group.count * group.size for group in experts.values()]

    pairs = zip(sizes(bits), sizes(AS_STORED), strict=True)
    return sum(held for held, stored in pairs if held < stored)
