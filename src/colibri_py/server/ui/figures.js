// The live figures, worked out from successive readings of /metrics.

const RECENT_CHANGES = 6;

/** How fast a counter grows. It spans changes and not seconds, since a token can take a minute. */
class Rate {
  #changes = [];

  perSecond(count, isBusy) {
    if (!isBusy) this.#changes = [];
    else if (count !== this.#changes.at(-1)?.count) {
      this.#changes = [...this.#changes, { count, ms: performance.now() }].slice(-RECENT_CHANGES);
    }
    if (this.#changes.length < 2) return 0;
    const [first, before, last] = [0, -2, -1].map((index) => this.#changes.at(index));
    // When the next change is overdue, the rate falls.
    const end = Math.max(last.ms, performance.now() - (last.ms - before.ms));
    return (1000 * (last.count - first.count)) / (end - first.ms);
  }
}

const tokenRate = new Rate();
const readRate = new Rate();
const { format: rounded } = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const { format: whole } = new Intl.NumberFormat("en");

function bytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = Math.max(0, Math.floor(Math.log10(count) / 3));
  return `${rounded(count / 1000 ** power)} ${units[power]}`;
}

function share(part, all) {
  return all ? `${((100 * part) / all).toFixed(1)}%` : "–";
}

function show(id, value, remark) {
  const cells = document.querySelectorAll(`#${id} dd`);
  cells[0].textContent = value;
  cells[1].textContent = remark;
}

function showState(state, { isStale }) {
  document.getElementById("state").textContent = state;
  document.querySelector("dl").classList.toggle("stale", isStale);
}

export function showNoFigures(reason) {
  showState(reason, { isStale: true });
}

export function showFigures(metrics) {
  const { running, waiting, generated_tokens_total: generated } = metrics;
  const { cached_tokens_total: cached, prompt_tokens_total: prompted } = metrics;
  const { accepted_tokens_total: accepted, drafted_tokens_total: drafted } = metrics;
  const speed = tokenRate.perSecond(generated, running > 0);
  showState(running + waiting ? "working" : "idle", { isStale: false });
  show("speed", `${rounded(speed)} tok/s`, `${whole(generated)} tokens so far`);
  show("queue", `${waiting} waiting`, `${running} running`);
  show("drafts", share(accepted, drafted), `${whole(accepted)} of ${whole(drafted)} tokens`);
  show("reuse", share(cached, prompted), `${whole(cached)} of ${whole(prompted)} tokens`);

  if (!("memory_bytes" in metrics)) {
    for (const id of ["memory", "hits", "reads"]) show(id, "Hidden", "Other users share this");
    return;
  }
  const { expert_hits_total: hits, expert_misses_total: misses, disk_bytes_total: read } = metrics;
  const uses = `${whole(hits)} of ${whole(hits + misses)} uses`;
  show("memory", bytes(metrics.memory_bytes), "of RAM in use");
  show("hits", share(hits, hits + misses), hits + misses ? uses : "No expert has been streamed");
  show("reads", `${bytes(readRate.perSecond(read, running > 0))}/s`, `${bytes(read)} so far`);
}
