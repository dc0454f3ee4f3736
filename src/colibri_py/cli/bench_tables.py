"""The reports of `colibri bench`, for people."""

from typing import Any

from colibri_py.tools.columns import columns

Report = dict[str, Any]

# For each row of the table: its label, and the factor from the JSON's unit to the label's.
_ROWS = {
    "load_s": ("load (s)", 1),
    "ttft_s": ("first token (s)", 1),
    "prefill_tok_s": ("prefill (tok/s)", 1),
    "decode_tok_s": ("decode (tok/s)", 1),
    "expert_hit_rate": ("expert hits (%)", 100),
    "prefetches_per_token": ("prefetches (/token)", 1),
    "prefetch_hits_per_token": ("prefetch hits (/token)", 1),
    "disk_bytes_per_token": ("disk (MB/token)", 1e-6),
    "command_buffers_per_token": ("command buffers (/token)", 1),
    "waits_per_token": ("waits (/token)", 1),
    "kernel_launches_per_token": ("launches (/token)", 1),
    "bytes_to_device_per_token": ("to GPU (kB/token)", 1e-3),
    "bytes_from_device_per_token": ("from GPU (kB/token)", 1e-3),
    "gpu_busy_share": ("GPU busy (%)", 100),
    "undrafted_tok_s": ("without drafts (tok/s)", 1),
    "drafted_tok_s": ("with right drafts (tok/s)", 1),
    "draft_speedup": ("their speedup (times)", 1),
    "drafted_tokens": ("drafted (tokens)", 1),
    "accepted_tokens": ("accepted (tokens)", 1),
    "held_bytes": ("weights and cache (GB)", 1e-9),
    "peak_rss_bytes": ("peak memory (GB)", 1e-9),
    "peak_vram_bytes": ("peak on the card (GB)", 1e-9),
}


def speed_table(report: Report) -> str:
    title = "{prompt_tokens} prompt tokens, {tokens} decode steps, {repeats} timed runs"
    if report["depth"]:
        title += ", at a depth of {depth}"
    if report["draft_length"]:
        title += ", and drafts of {draft_length} that are all accepted"
    rows = [["", "median", "min", "max"]]
    for name, (label, factor) in _ROWS.items():
        if report[name] is None:
            continue
        values = [report[name], *report["spread"].get(name, {}).values()]
        rows.append([label, *(f"{value * factor:,.3f}" for value in values)])
    lines = [title.format_map(report), *columns(rows, "<>>>")]
    if profile := report["profile"]:
        lines += _profile_lines(profile)
    return "\n".join(lines)


def quality_table(report: Report) -> str:
    title = "{scored_tokens} tokens scored against the unquantized model"
    figures = {
        "perplexity": "{perplexity:,.3f}",
        "unquantized perplexity": "{reference_perplexity:,.3f}",
        "mean KL (nats)": "{kl:.5f}",
        "its standard error": "{kl_error:.5f}",
        "same top token": "{same_top_token:.1%}",
    }
    rows = [(label, figure.format_map(report)) for label, figure in figures.items()]
    return "\n".join([title.format_map(report), *columns(rows, "<>")])


def _profile_lines(profile: Report) -> list[str]:
    bandwidth, peak = profile["memory_bytes_s"] / 1e9, profile["multiply_adds_s"] / 1e9
    lines = ["", f"Limits: {bandwidth:,.1f} GB/s from memory, {peak:,.1f} G multiply-adds/s"]
    for phase, heading in ("prefill", "the prompt"), ("decode", "a decode step"):
        rows = [[heading, "calls", "ms", "of time", "of limit", "bound by"]]
        rows += map(_operation_cells, profile[phase])
        lines += ["", *columns(rows, "<>>>>>")]
    return lines


def _operation_cells(total: Report) -> list[str]:
    share = total["share_of_limit"]
    return [
        total["operation"],
        f"{total['calls']:,.0f}",
        f"{total['seconds'] * 1e3:,.3f}",
        f"{total['share_of_time']:.1%}",
        "" if share is None else f"{share:.0%}",
        total["bound"] or "",
    ]
