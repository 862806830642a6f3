// Draws questions and answers.

import { $, element } from "./dom.js";
import { Markdown } from "./markdown.js";

const [scroller, list] = [$("messages"), $("list")];

// Keep the newest text in view, unless the user has scrolled up to read.
let following = true;
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const atTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 30;
  following = atTheEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
const resized = new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight));
resized.observe(list);
resized.observe(scroller);

function paragraph(className, text, parent = list) {
  return Object.assign(element("p", className, parent, text), { dir: "auto" });
}

export const showNote = (text) => paragraph("note", text);
export const showError = (text) => paragraph("error", text);

export function showQuestion(text) {
  following = true;
  return paragraph("user", text);
}

// Replaces what is shown with these messages, which are in OpenAI's format.
export function showMessages(messages) {
  list.replaceChildren();
  const tools = new Map();
  for (const message of messages) {
    const text = textOf(message);
    for (const call of message.tool_calls ?? []) tools.set(call.id, call.function.name);
    if (message.role === "user") {
      showQuestion(text);
      if (message.unanswered) showNote("No answer was kept for this.");
    } else if (message.role === "assistant" && text) {
      const markdown = new Markdown(element("div", "assistant", list));
      markdown.append(text);
      markdown.end();
    } else if (message.role === "tool" && /^Error\b/.test(text)) {
      paragraph("tool failed", `${tools.get(message.tool_call_id)}: ${text}`);
    }
  }
}

export function textOf({ content }) {
  if (!Array.isArray(content)) return content ?? "";
  return content.map((part) => part.text ?? `[${part.type}]`).join("\n");
}

// One answer, drawn from its events as they arrive.
export class Answer {
  box = element("div", "answer", list);
  #text = null;
  #reasoning = null;
  #tools = new Map();

  get isEmpty() {
    return !this.#text?.source.trim();
  }

  note(name, data) {
    if (name === "token") {
      this.#text ??= new Markdown(element("div", "assistant", this.box));
      this.#text.append(data.text);
    } else if (name === "reasoning") {
      (this.#reasoning ??= paragraph("reasoning", "", this.box)).append(data.text);
    } else if (name === "trimmed") {
      const oldest = data.messages === 1 ? "message was" : `${data.messages} messages were`;
      paragraph("note", `The oldest ${oldest} not sent to the model.`, this.box);
    } else if (name === "tool_call") {
      this.#endStep();
      this.#tools.set(data.id, { name: data.name, line: paragraph("tool", "", this.box) });
    } else if (name === "progress") {
      const tool = this.#tools.get(data.id);
      if (tool) tool.line.textContent = `${tool.name}: ${data.text}`;
    } else if (name === "tool_result") {
      this.#tools.get(data.id)?.line.remove();
      const reason = `${data.name}: ${data.content}`;
      if (data.outcome !== "done") paragraph("tool failed", reason, this.box);
    } else if (name === "restart") {
      this.#endStep();
      this.box.replaceChildren();
    }
  }

  end() {
    this.#endStep();
    for (const { line } of this.#tools.values()) line.remove();
    for (const question of this.box.querySelectorAll(".approval")) question.remove(); // [storage]
  }

  #endStep() {
    this.#text?.end();
    this.#text = this.#reasoning = null;
  }
}
