// The chat that is on the screen, and the one thing that it is doing.
//
//   loading -> ready -> sending -> answering -> ready
//      '-> unloaded        '-> ready, with the text back in the box
//
// Only a chat that is ready can send. Each piece of work has a signal, which Stop and `close`
// abort. Work looks at its signal after every wait, so a late reply changes nothing.

import { Problem } from "./api.js";
import { askForApproval } from "./approvals.js"; // [storage]
import { giveBack, takeOut } from "./composer.js";
import { explain } from "./explain.js";
import { Answer, showError, showMessages, showNote, showQuestion, textOf } from "./messages.js";
import { dismiss, notify } from "./notices.js";
import { state, update } from "./state.js";
import { Timeline, clearTimeline } from "./timeline.js";

// The status of a stream waits for its first event, so the model can fail before there is one.
const MODEL_FAILURES = ["upstream_error", "call_timeout", "budget_exceeded", "context_too_long"];

export class Chat {
  #phase;
  #thread;
  #onPhase;
  #work = new AbortController();
  #questions = 0; // How many the thread has.
  #turn = null; // What is drawn of the message in flight: {question, answer, timeline}.

  constructor(thread, onPhase) {
    [this.#thread, this.#onPhase] = [thread, onPhase];
    showMessages([]);
    clearTimeline();
    this.#load();
  }

  close() {
    this.#work.abort();
    this.#endTurn("stopped");
    dismiss("chat");
  }

  async send(text) {
    if (this.#phase !== "ready" || !text.trim()) return;
    const signal = this.#begin("sending");
    // The last try may have arrived though its reply did not. With the same id, it counts once.
    const earlier = state.outbox;
    const id = earlier?.text === text ? earlier.id : randomId();
    const message = { text, id, position: this.#questions, givenBack: false };
    update({ outbox: message });
    takeOut(text);
    this.#turn = { question: showQuestion(text), timeline: new Timeline() };
    let events;
    try {
      events = await this.#thread.send(message, signal);
    } catch (error) {
      if (signal.aborted) return;
      this.#takeBack(MODEL_FAILURES.includes(error.code) ? error.code : null);
      // [storage:start]
      // Another tab is being answered, or an earlier try did arrive. Show that answer.
      if (error.code === "conflict") this.#load();
      // [storage:end]
      return notify("chat", explain(error), () => this.send(text));
    }
    if (signal.aborted) return;
    update({ outbox: null, accepted: true });
    this.#questions += 1;
    const succeeded = await this.#show(events, signal);
    // If a different message was in doubt and did arrive, it belongs on the screen.
    if (succeeded && earlier && earlier.id !== id) this.#load();
  }

  // Frees the page at once, whether or not the service replies.
  async stop() {
    if (!["loading", "sending", "answering"].includes(this.#phase)) return;
    const phase = this.#phase;
    const signal = this.#begin("ready");
    if (phase === "loading") return this.#failToLoad("Loading was stopped.");
    if (phase === "sending") this.#takeBack("stopped");
    else this.#endTurn("stopped");
    const note = showNote("Asking the service to stop…");
    try {
      const outdated = await this.#thread.stop();
      note.textContent = "Stopped. A tool with a side effect finishes if it had started.";
      if (outdated && !signal.aborted) this.#load();
    } catch (error) {
      note.textContent = "The service did not confirm the stop, so the answer may go on.";
      if (!signal.aborted) notify("chat", explain(error), () => this.#load());
    }
  }

  async #load() {
    const signal = this.#begin("loading");
    let loaded;
    try {
      loaded = await this.#thread.load(signal);
    } catch (error) {
      if (!signal.aborted) this.#failToLoad(`This chat did not load. ${explain(error)}`);
      return;
    }
    if (signal.aborted) return;
    showMessages(loaded.messages);
    const questions = loaded.messages.filter(({ role }) => role === "user").map(textOf);
    this.#questions = questions.length;
    if (questions.length) update({ accepted: true });
    this.#settleOutbox(questions);
    if (!loaded.events) return this.#enter("ready");
    this.#turn = { timeline: new Timeline() };
    await this.#show(loaded.events, signal);
  }

  #failToLoad(text) {
    this.#enter("unloaded");
    notify("chat", text, () => this.#load());
  }

  // The loaded questions show whether a message that was in doubt has arrived.
  #settleOutbox(questions) {
    if (!state.outbox) return;
    const { text, position } = state.outbox;
    if (questions[position] !== text) return this.#giveBack();
    takeOut(text);
    update({ outbox: null });
  }

  // Draws an answer to its end. Returns whether it succeeded.
  async #show(events, signal) {
    this.#enter("answering");
    const { answer, timeline } = Object.assign(this.#turn, { answer: new Answer() });
    let outcome = "done";
    try {
      for await (const { name, data } of events) {
        if (signal.aborted) return;
        if (name === "error") throw new Problem(data);
        if (name === "done") {
          if (answer.isEmpty) showNote("The model's answer was empty.");
          const reason = data.finish_reason;
          if (reason !== "stop") showNote(`The model stopped early: ${reason}.`);
          break;
        }
        answer.note(name, data);
        timeline.note(name, data);
        // [storage:start]
        if (name === "approval") askForApproval(data, answer.box, this.#thread);
        if (name === "disconnected") notify("stream", "The connection was lost. Reconnecting…");
        else dismiss("stream");
        // [storage:end]
      }
    } catch (error) {
      if (signal.aborted) return;
      outcome = error.code === "cancelled" ? "stopped" : (error.code ?? "failed");
      if (outcome === "stopped") showNote("This answer was stopped.");
      else showError(explain(error));
    }
    if (signal.aborted) return;
    this.#endTurn(outcome);
    this.#enter("ready");
    return outcome === "done";
  }

  // For a message that was not accepted. `outcome` is null if it never reached the model.
  #takeBack(outcome) {
    const { question, timeline } = this.#turn;
    this.#turn = null;
    question.remove();
    if (outcome) timeline.end(outcome);
    else timeline.refuse();
    this.#giveBack();
    this.#enter("ready");
  }

  // Only once, because the user may have edited or deleted the text since.
  #giveBack() {
    if (!state.outbox.givenBack) giveBack(state.outbox.text);
    update({ outbox: { ...state.outbox, givenBack: true } });
  }

  #endTurn(outcome) {
    this.#turn?.answer?.end();
    this.#turn?.timeline.end(outcome);
    this.#turn = null;
    dismiss("stream"); // [storage]
  }

  // Ends whatever was in progress, and returns the signal of the new work.
  #begin(phase) {
    this.#work.abort();
    this.#work = new AbortController();
    dismiss("chat");
    this.#enter(phase);
    return this.#work.signal;
  }

  #enter(phase) {
    this.#phase = phase;
    this.#onPhase(phase);
  }
}

// `crypto.randomUUID` is missing on a page that is served over plain HTTP.
function randomId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
