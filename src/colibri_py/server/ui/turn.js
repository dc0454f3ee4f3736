// One question and its reply on the page. Text only ever goes into text nodes.

export class Turn {
  #article = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  #reasoning = new Text();
  #answer = new Text();
  #remarks = [];

  constructor(question, parent) {
    this.#part(".question").textContent = question;
    this.#part(".reasoning").append(this.#reasoning);
    this.#part(".answer").append(this.#answer);
    this.#article.setAttribute("aria-busy", "true");
    parent.append(this.#article);
  }

  get isEmpty() {
    return !this.#answer.data && !this.#reasoning.data;
  }

  /** The reply as the next request sends it. With its reasoning, the server can resume from it. */
  get message() {
    const reasoning = this.#reasoning.data || undefined;
    return { role: "assistant", content: this.#answer.data, reasoning_content: reasoning };
  }

  add({ choices: [choice], usage }) {
    this.#reasoning.appendData(choice?.delta.reasoning_content ?? "");
    this.#answer.appendData(choice?.delta.content ?? "");
    this.#part("details").hidden = !this.#reasoning.data;
    if (choice?.finish_reason === "length") this.remark("Cut off at the token limit");
    if (usage) {
      const cached = usage.prompt_tokens_details.cached_tokens;
      this.remark(`${usage.prompt_tokens} tokens in (${cached} cached), ${usage.completion_tokens} out`);
    }
  }

  remark(text) {
    this.#remarks.push(text);
    this.#part(".remark").textContent = this.#remarks.join(" · ");
  }

  end() {
    this.#article.setAttribute("aria-busy", "false");
    const copy = this.#part("button");
    copy.hidden = !this.#answer.data || !navigator.clipboard; // Plain HTTP has it only on loopback.
    copy.onblur = () => (copy.textContent = "Copy");
    copy.onclick = async () => {
      await navigator.clipboard.writeText(this.#answer.data);
      copy.textContent = "Copied";
    };
  }

  remove() {
    this.#article.remove();
  }

  #part(selector) {
    return this.#article.querySelector(selector);
  }
}
