// The budget, and a bar for each call, worked out from the events that any client receives.

import { $, element } from "./dom.js";

const now = () => performance.now() / 1000;
const words = (code) => code.replaceAll("_", " ");

// What becomes of the model's row, for each ending that is not simply "failed".
const MODEL_STATES = {
  done: "done",
  step_limit: "done",
  usage_limit: "cancelled",
  call_timeout: "timed_out",
  stopped: "cancelled",
  budget_exceeded: "cancelled",
  shutting_down: "cancelled",
  connection_lost: "unknown",
};

let budget = null;

// In seconds. Until it is known, the timeline shows the time spent.
export function setBudget(seconds) {
  budget = seconds;
  $("left").textContent = `${budget} s`;
}

export function clearTimeline() {
  $("calls").replaceChildren();
  $("outcome").textContent = "";
  $("left").textContent = budget ? `${budget} s` : "";
  $("budget").style.width = "100%";
}

export class Timeline {
  #began;
  #stoppedAt;
  #calls;
  #tools;
  #model;
  #frame;

  constructor() {
    this.#start();
  }

  note(name, data) {
    const tool = this.#tools.get(data.id);
    if (name === "tool_call") {
      this.#close(this.#model, "done");
      this.#tools.set(data.id, this.#open(`${data.name}(${summary(data.arguments)})`));
    } else if (name === "progress" && tool) {
      tool.detail.textContent = data.text;
    } else if (name === "tool_result" && tool) {
      this.#close(tool, data.outcome);
      if (data.outcome !== "done") tool.detail.textContent = data.content;
      this.#tools.delete(data.id);
      // The model is asked again as soon as the last tool has answered.
      if (!this.#tools.size) this.#model = this.#open("model");
    } else if (name === "restart") {
      this.#start();
    }
    // [storage:start]
    if (name === "approval") {
      if (tool) tool.row.dataset.state = "waiting";
      this.#stoppedAt ??= now(); // No budget runs while a person decides.
      $("outcome").textContent = "waiting for approval";
    }
    // [storage:end]
    this.#drawSoon();
  }

  // `outcome` is "done", "stopped" or a problem's code.
  end(outcome) {
    const failed = this.#calls.filter((call) => call.ended && call.row.dataset.state !== "done");
    this.#close(this.#model, MODEL_STATES[outcome] ?? "failed");
    for (const call of this.#calls) this.#close(call, "cancelled");
    this.#stoppedAt ??= now();
    const but = `, but ${failed.length} ${failed.length === 1 ? "call" : "calls"} did not succeed`;
    $("outcome").textContent = words(outcome) + (outcome === "done" && failed.length ? but : "");
    this.#draw();
  }

  // The service did not take the message, so the model was never called.
  refuse() {
    this.end("not_sent");
    $("calls").replaceChildren();
  }

  #start() {
    clearTimeline();
    $("outcome").textContent = "running";
    [this.#began, this.#stoppedAt, this.#calls, this.#tools] = [now(), null, [], new Map()];
    this.#model = this.#open("model");
    this.#draw();
  }

  #open(label) {
    const row = element("li", "row", $("calls"));
    element("span", "label", row, label).title = label;
    const text = element("span", "state", row);
    const bar = element("div", "bar", element("div", "track", row));
    const detail = Object.assign(element("p", "detail", row), { dir: "auto" });
    row.dataset.state = "running";
    $("calls").scrollTop = $("calls").scrollHeight;
    const call = { row, text, bar, detail, began: now(), ended: null };
    this.#calls.push(call);
    return call;
  }

  #close(call, state) {
    if (call.ended) return;
    call.ended = this.#stoppedAt ?? now();
    call.row.dataset.state = state;
  }

  #drawSoon() {
    this.#frame ||= setTimeout(() => this.#draw(), 50);
  }

  #draw() {
    clearTimeout(this.#frame);
    this.#frame = null;
    const time = this.#stoppedAt ?? now();
    const elapsed = time - this.#began;
    const left = Math.max(0, budget - elapsed);
    $("left").textContent = budget
      ? `${left.toFixed(1)} s of ${budget} s left`
      : `${elapsed.toFixed(1)} s spent`;
    $("budget").style.width = `${budget ? (100 * left) / budget : 100}%`;
    const scale = 100 / Math.max(elapsed, 1);
    for (const { row, text, bar, began, ended } of this.#calls) {
      const seconds = Math.max(0, (ended ?? time) - began);
      text.textContent = `${words(row.dataset.state)} · ${seconds.toFixed(1)} s`;
      bar.style.marginLeft = `${(began - this.#began) * scale}%`;
      bar.style.width = `${seconds * scale}%`;
    }
    if (!this.#stoppedAt) this.#drawSoon();
  }
}

function summary(json) {
  try {
    return Object.values(JSON.parse(json)).map((value) => JSON.stringify(value)).join(", ");
  } catch {
    return json;
  }
}
