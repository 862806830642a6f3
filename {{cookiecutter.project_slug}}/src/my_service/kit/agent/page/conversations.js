// The picker for one key's stored conversations.

import { $ } from "./dom.js";
import { explain } from "./explain.js";
import { dismiss, notify } from "./notices.js";
import { state, update } from "./state.js";

export class Picker {
  #client;
  #open;
  #titles = new Map();
  #next = null;
  #closing = new AbortController();

  // Calls `open(id)` when the user chooses one. The id of a new conversation is empty.
  constructor(client, open) {
    [this.#client, this.#open] = [client, open];
    const { signal } = this.#closing;
    $("conversation").addEventListener("change", () => open($("conversation").value), { signal });
    $("older").addEventListener("click", () => this.#list(), { signal });
    $("delete").addEventListener("click", () => this.#delete(), { signal });
    $("older").hidden = true;
    this.draw();
    this.#list();
  }

  close() {
    this.#closing.abort();
    dismiss("picker");
  }

  add(id, title) {
    this.#remember(id, title);
    this.draw();
  }

  draw() {
    // An id starts with its time of creation. The open one may be older than any that is listed.
    const ids = [...new Set([...this.#titles.keys(), state.conversation])].filter(Boolean);
    $("conversation").length = 1;
    for (const id of ids.sort().reverse()) {
      const option = new Option(this.#titles.get(id)?.trim() || "Untitled", id);
      $("conversation").add(Object.assign(option, { dir: "auto" }));
    }
    $("conversation").value = state.conversation;
    $("delete").disabled = !state.conversation;
  }

  // A conversation keeps its first title.
  #remember(id, title) {
    if (!this.#titles.get(id)) this.#titles.set(id, title.slice(0, 80));
  }

  async #list() {
    const { signal } = this.#closing;
    $("older").disabled = true;
    try {
      const path = `v1/conversations${this.#next ? `?cursor=${this.#next}` : ""}`;
      const page = await this.#client.json("GET", path, { signal });
      if (signal.aborted) return;
      for (const { id, title } of page.conversations) this.#remember(id, title);
      update({ accepted: true });
      this.#next = page.next;
      $("older").hidden = !page.next;
      dismiss("picker");
      this.draw();
    } catch (error) {
      if (signal.aborted) return;
      notify("picker", explain(error), () => this.#list());
    }
    $("older").disabled = false;
  }

  async #delete() {
    const [id, { signal }] = [state.conversation, this.#closing];
    if (!confirm("Delete this conversation?")) return;
    try {
      await this.#client.json("DELETE", `v1/conversations/${id}`, { signal });
    } catch (error) {
      if (signal.aborted) return;
      if (error.code !== "not_found") return notify("picker", `Not deleted. ${explain(error)}`);
    }
    this.#titles.delete(id);
    if (id === state.conversation) this.#open("");
    else this.draw();
  }
}
