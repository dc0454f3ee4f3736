"""Time Vulkan beside our CUDA on one NVIDIA card, and beside llama.cpp's Vulkan."""

import sys
from pathlib import Path
from statistics import median

import click

from benchmarks.engines import GpuLlama, Setting, find_llama_bench, run_for_json
from benchmarks.workloads import GPU_CASES, OLMOE, PHASES, Phase

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
SHARES: dict[Phase, float] = {"prefill": 0.6, "decode": 0.8}  # the least, of CUDA's speed
SLICE = ["--synthetic", "kimi-k3", "--layers", "4", "--experts", "128", "--bits", "4"]
FILE_TYPE = "Q4_K_M"
CASE = GPU_CASES["olmoe-q4_k_m"].on_gpu("vulkan")


def our_speeds(model: list[str], backend: str) -> dict[Phase, float]:
    work = f"-p {CASE.sizes.prompt} -n {CASE.sizes.new} -r {CASE.repeats} --backend {backend}"
    command = [sys.executable, "-m", "colibri_py", "bench", *model, *work.split(), "--json"]
    report = run_for_json(command)
    return {phase: report[f"{phase}_tok_s"] for phase in PHASES}


def peer_speeds(peer: GpuLlama) -> dict[Phase, float]:
    timer, setting = peer.timer(CASE), Setting(FILE_TYPE, peer.flags_to_try()[0])
    return {phase: median(timer(CASE.peer_sizes(phase), setting)[phase]) for phase in PHASES}


@click.command()
@click.option("--gguf", type=FOLDER, required=True, help="Holds make_olmoe_gguf's file.")
@click.option("--llama", type=FOLDER, help="A llama.cpp that is built for Vulkan.")
def main(gguf: Path, llama: Path | None) -> None:
    """Exits with 1 if Vulkan misses its share of CUDA's speed, or is behind llama.cpp."""
    olmoe = [str(OLMOE.gguf(gguf, FILE_TYPE))]
    click.echo("| Workload | Vulkan | CUDA | Share | Target | llama.cpp |\n" + "|---" * 6 + "|")
    is_met = True
    for title, model in ("The slice", SLICE), ("OLMoE's shape", olmoe):
        vulkan, cuda = our_speeds(model, "vulkan"), our_speeds(model, "cuda")
        peer: dict[Phase, float] = {}
        if llama and model is olmoe:
            peer = peer_speeds(GpuLlama(find_llama_bench(llama), gguf, threads=1))
        for phase, least in SHARES.items():
            share = vulkan[phase] / cuda[phase]
            ours = f"{vulkan[phase]:,.0f} | {cuda[phase]:,.0f} | {share:.0%} | {least:.0%}"
            click.echo(f"| {title}, {phase} | {ours} | {f'{peer[phase]:,.0f}' if peer else ''} |")
            is_met &= share >= least and vulkan[phase] > peer.get(phase, 0)
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
