// What the page's controls do, and the loop that keeps its figures fresh.

import { KeyNeeded, hasKey, readMetrics, request, setKey, streamChat } from "./api.js";
import { showFigures, showNoFigures } from "./figures.js";
import { Turn } from "./turn.js";

const POLL_MS = 500;
const NEAR_END_PX = 40;

const byId = (id) => document.getElementById(id);
const promptBox = byId("prompt");
const scroller = byId("scroller");

let conversation = []; // the messages that the next request repeats
let underWay = null; // the AbortController of the reply that is being streamed
let followsEnd = true; // false while the reader has scrolled up

function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

function askForKey() {
  if (!byId("key-form").hidden) return;
  byId("key-form").hidden = false;
  byId("key").focus();
  showError(hasKey() ? "The server refused that key." : "");
}

function setPrompt(text) {
  promptBox.value = text;
  fitPrompt();
}

function fitPrompt() {
  promptBox.style.height = "auto";
  const borders = promptBox.offsetHeight - promptBox.clientHeight;
  promptBox.style.height = `${promptBox.scrollHeight + borders}px`;
}

function setUnderWay(controller) {
  if (document.activeElement.matches("#send, #stop")) promptBox.focus();
  underWay = controller;
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
}

async function ask(text) {
  const messages = conversation; // "New chat" may replace it before this reply has ended.
  const question = { role: "user", content: text };
  const system = byId("system").value;
  const fields = {
    model: byId("model").textContent,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages, question],
    reasoning_effort: byId("effort").value || undefined,
  };
  const turn = new Turn(text, byId("turns"));
  setUnderWay(new AbortController());
  try {
    for await (const chunk of streamChat(fields, underWay.signal)) turn.add(chunk);
  } catch (error) {
    turn.remark(underWay.signal.aborted ? "Stopped" : "Failed");
    if (error instanceof KeyNeeded) askForKey();
    else if (!underWay.signal.aborted) showError(`The request failed: ${error.message}`);
  }
  turn.end();
  setUnderWay(null);

  if (turn.message.content) messages.push(question, turn.message);
  else if (messages === conversation) takeBack(turn, text);
}

/** A question that got no answer goes back into the box, unless another is being typed there. */
function takeBack(turn, text) {
  turn.remark("No answer, so the model will not see this turn");
  if (promptBox.value) return;
  setPrompt(text);
  if (turn.isEmpty) turn.remove();
}

async function refresh() {
  try {
    showFigures(await readMetrics());
    if (!byId("model").textContent) {
      const models = await (await request("v1/models")).json();
      byId("model").textContent = models.data[0].id;
    }
  } catch (error) {
    byId("model").textContent = ""; // The server may come back with another.
    showNoFigures(error instanceof KeyNeeded ? "needs a key" : "unreachable");
    if (error instanceof KeyNeeded) askForKey();
  }
}

async function poll() {
  if (!document.hidden && byId("key-form").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = promptBox.value;
  if (underWay || !text.trim()) return;
  showError("");
  setPrompt("");
  followsEnd = true;
  ask(text);
};

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return showError("A key has only printable ASCII characters.");
  setKey(key);
  byId("key-form").reset();
  byId("key-form").hidden = true;
  showError("");
  promptBox.focus();
};

byId("new-chat").onclick = () => {
  underWay?.abort();
  conversation = [];
  byId("turns").replaceChildren();
  showError("");
  promptBox.focus();
};

byId("stop").onclick = () => underWay?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) underWay?.abort();
};

promptBox.oninput = fitPrompt;
promptBox.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

let lastTop = 0;
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  // The text may have grown since the page's own scroll, so only a move upward stops following.
  followsEnd = isAtEnd || (followsEnd && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
new ResizeObserver(() => {
  if (followsEnd) scroller.scrollTop = scroller.scrollHeight;
}).observe(byId("turns"));

poll();
