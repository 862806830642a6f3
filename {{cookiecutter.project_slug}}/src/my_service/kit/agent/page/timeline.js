// The budget, and a bar for each call, worked out from the events that any client receives.

const $ = (id) => document.getElementById(id);
const now = () => performance.now() / 1000;

export class Timeline {
  #began = now();
  #ended = null;
  #calls = [];
  #tools = new Map();
  #model = null;

  constructor(budget) {
    this.budget = budget;
    $("calls").replaceChildren();
    $("outcome").textContent = "running";
    this.#model = this.#open("model");
    this.#draw();
  }

  note(name, data) {
    if (name === "tool_call") {
      this.#close(this.#model, "done");
      this.#tools.set(data.id, this.#open(`${data.name}(${summary(data.arguments)})`));
    } else if (name === "tool_result") {
      this.#close(this.#tools.get(data.id), data.outcome);
      this.#tools.delete(data.id);
      // The model is asked again as soon as the last tool has answered.
      if (!this.#tools.size) this.#model = this.#open("model");
    }
  }

  // `outcome` is "done", "stopped" or a problem's code.
  end(outcome) {
    const states = { done: "done", call_timeout: "timed_out", step_limit: "done" };
    const cancelled = ["stopped", "budget_exceeded", "shutting_down"].includes(outcome);
    this.#close(this.#model, cancelled ? "cancelled" : states[outcome] ?? "failed");
    for (const call of this.#calls) this.#close(call, "cancelled");
    this.#ended = now();
    $("outcome").textContent = outcome;
    this.#draw();
  }

  #open(label) {
    const row = element("li", "row", $("calls"));
    element("span", "", row).textContent = row.title = label;
    const text = element("span", "state", row);
    const bar = element("div", "bar", element("div", "track", row));
    row.dataset.state = "running";
    $("calls").scrollTop = $("calls").scrollHeight;
    const call = { row, text, bar, began: now(), ended: null };
    this.#calls.push(call);
    return call;
  }

  #close(call, state) {
    if (!call || call.ended) return;
    call.ended = now();
    call.row.dataset.state = state;
  }

  #draw() {
    const elapsed = (this.#ended ?? now()) - this.#began;
    const left = Math.max(0, this.budget - elapsed);
    $("left").textContent = `${left.toFixed(1)} s of ${this.budget} s left`;
    $("budget").style.width = `${(100 * left) / this.budget}%`;
    const scale = 100 / Math.max(elapsed, 1);
    for (const { row, text, bar, began, ended } of this.#calls) {
      const seconds = (ended ?? now()) - began;
      text.textContent = `${row.dataset.state.replace("_", " ")} · ${seconds.toFixed(1)} s`;
      bar.style.marginLeft = `${(began - this.#began) * scale}%`;
      bar.style.width = `${seconds * scale}%`;
    }
    if (!this.#ended) requestAnimationFrame(() => this.#ended || this.#draw());
  }
}

export function element(tag, className, parent) {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

function summary(json) {
  try {
    return Object.values(JSON.parse(json)).map((value) => JSON.stringify(value)).join(", ");
  } catch {
    return json;
  }
}
