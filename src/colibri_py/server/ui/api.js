// Requests to the server that this page came from.

const KEY_ITEM = "colibri-api-key";

export class KeyNeeded extends Error {}

/** The key outlasts a reload, but not its tab. */
export function setKey(key) {
  sessionStorage.setItem(KEY_ITEM, key);
}

export function hasKey() {
  return sessionStorage.getItem(KEY_ITEM) !== null;
}

export async function request(path, options = {}) {
  const headers = new Headers(options.headers);
  if (hasKey()) headers.set("Authorization", `Bearer ${sessionStorage.getItem(KEY_ITEM)}`);
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error may not be JSON.
  const message = body?.error?.message ?? `the server answered with status ${response.status}`;
  throw response.status === 401 ? new KeyNeeded(message) : new Error(message);
}

/** Yields the chunks of a streamed chat completion. Throws unless the stream reaches its end. */
export async function* streamChat(fields, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the reply ended");
}

/** The samples of /metrics that have no labels, by their names after "colibri_". */
export async function readMetrics() {
  const text = await (await request("metrics")).text();
  const samples = [...text.matchAll(/^colibri_(\w+) (\S+)$/gm)];
  return Object.fromEntries(samples.map(([, name, value]) => [name, Number(value)]));
}
