// A thread whose messages the service stores, and whose answers are runs. A run goes on without
// this page, so a reload or a lost connection can pick it up again. See thread.js for the methods.

import { textOf } from "./messages.js";
import { state, update } from "./state.js";

const UNFINISHED = ["queued", "running", "waiting"];

export class StoredThread {
  #client;
  #picker;
  #conversation = state.conversation;
  #run = null; // A promise, because Stop may come before the service has named the run.
  #shown = false;

  constructor(client, picker) {
    [this.#client, this.#picker] = [client, picker];
  }

  async load(signal) {
    const id = this.#conversation;
    if (!id) return { messages: [] };
    // The run comes first. One that ended between the two calls would otherwise be in neither.
    const get = (path) => this.#client.json("GET", path, { signal });
    const [run] = (await get(`v1/runs?conversation_id=${id}&limit=1`)).runs;
    const { messages } = await get(`v1/conversations/${id}`);
    signal.throwIfAborted();
    const questions = messages.filter(({ role }) => role === "user");
    this.#picker.add(id, textOf(questions[0] ?? {}));
    if (!UNFINISHED.includes(run?.status)) return { messages };

    // The run's events hold all of its answer, so leave out the part that is stored already.
    const asked = messages.slice(0, messages.findLastIndex(({ role }) => role === "user") + 1);
    delete asked.at(-1)?.unanswered;
    [this.#run, this.#shown] = [Promise.resolve(run), true];
    return { messages: asked, events: this.#follow(run.id, signal) };
  }

  async send({ text, id }, signal) {
    [this.#run, this.#shown] = [null, false];
    if (!this.#conversation) {
      const created = await this.#client.json("POST", "v1/conversations", { signal });
      signal.throwIfAborted();
      update({ conversation: (this.#conversation = created.id) });
      this.#picker.add(created.id, "");
    }
    const messages = [{ role: "user", content: text }];
    const body = { messages, conversation_id: this.#conversation };
    // Stop does not abort this call: it needs the reply, to know which run to cancel.
    this.#run = this.#client.json("POST", "v1/runs", { body, headers: { "idempotency-key": id } });
    const run = await this.#run;
    signal.throwIfAborted();
    this.#shown = true;
    this.#picker.add(this.#conversation, text);
    return this.#follow(run.id, signal);
  }

  async stop() {
    const shown = this.#shown;
    const run = await this.#run;
    if (!run) return false;
    const { status } = await this.#client.json("DELETE", `v1/runs/${run.id}`);
    return !shown || status !== "cancelled";
  }

  // Whether a call still waits. A replay also holds the questions that have been answered.
  async isWaiting(call) {
    const { status, approvals } = await this.#client.json("GET", `v1/runs/${(await this.#run).id}`);
    return status !== "waiting" || approvals.some(({ id }) => id === call);
  }

  async decide(call, approved) {
    const path = `v1/runs/${(await this.#run).id}/approvals/${encodeURIComponent(call)}`;
    await this.#client.json("POST", path, { body: { approved } });
  }

  // The run's events from its first, over as many connections as it takes. The events
  // `connected` and `disconnected` are the page's own.
  async *#follow(run, signal) {
    let [last, failures] = ["0", 0];
    while (true) {
      try {
        const options = { headers: { "last-event-id": last }, signal };
        const events = await this.#client.events("GET", `v1/runs/${run}/events`, options);
        yield { name: "connected", data: {} };
        for await (const event of events) {
          if (!event.id) break; // An error of this stream, such as its own budget, not of the run.
          [last, failures] = [event.id, 0];
          yield event;
        }
      } catch (error) {
        const refused = error.status < 500 && ![408, 429].includes(error.status);
        if (signal.aborted || refused) throw error;
        // A quiet stream's own budget can end before it has sent a status.
        if (error.code !== "budget_exceeded") yield { name: "disconnected", data: {} };
      }
      await new Promise((resolve) => setTimeout(resolve, Math.min(250 * 2 ** failures++, 5000)));
    }
  }
}
