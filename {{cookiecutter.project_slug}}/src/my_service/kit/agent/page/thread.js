// Where a chat's messages live, and how it is answered. This one keeps them in the browser tab,
// and sends all of them with each question.

import { state, update } from "./state.js";

export class TabThread {
  #client;

  constructor(client) {
    this.#client = client;
  }

  // Returns {messages}, and the `events` of any answer that is still in progress.
  async load() {
    return { messages: state.messages };
  }

  // Resolves to the answer's events once the service has accepted the message.
  async send({ text, id }, signal) {
    const [earlier, question] = [state.messages, { role: "user", content: text }];
    // Whatever made a question fail must not spoil the later ones, so it is left out.
    const messages = [...earlier.filter((message) => !message.unanswered), question];
    const [body, headers] = [{ messages, stream: true }, { "idempotency-key": id }];
    const events = await this.#client.events("POST", "v1/chat", { body, headers, signal });
    signal.throwIfAborted();
    update({ messages: [...earlier, { ...question, unanswered: true }] });

    async function* keepingTheAnswer() {
      for await (const event of events) {
        signal.throwIfAborted();
        // `done` holds the tool calls and their results too, which the next turn needs.
        if (event.name === "done") {
          update({ messages: [...earlier, question, ...event.data.messages] });
        }
        yield event;
      }
    }
    return keepingTheAnswer();
  }

  // Called after the signal is aborted. Returns whether the messages must be loaded again.
  async stop() {
    return false; // The service cancels a chat whose connection has closed.
  }
}
