// Everything from the model goes in through text nodes, so it can never become markup.

import { readEvents, request } from "./api.js";
import { currentConversation, setUpConversations } from "./conversations.js"; // [storage]
import { Timeline, element } from "./timeline.js";

const $ = (id) => document.getElementById(id);
const history = [];
let running = null;

const config = request("GET", "page/config").then((response) => response.json());
config.then(({ name, budget, needs_key, scripted }) => {
  document.title = $("name").textContent = name;
  $("left").textContent = `${budget} s`;
  $("key").placeholder = needs_key ? "required" : "not needed";
  $("scripted").hidden = $("scenarios").hidden = !scripted;
});

function show(className, text = "") {
  $("empty").hidden = true;
  const paragraph = element("p", className, $("messages"));
  paragraph.textContent = text;
  $("messages").scrollTop = $("messages").scrollHeight;
  return paragraph;
}

function setRunning(controller) {
  running = controller;
  $("messages").ariaBusy = String(Boolean(running));
  for (const button of document.querySelectorAll("button, select")) {
    button.disabled = Boolean(running) !== (button === $("stop"));
  }
}

async function ask(content) {
  setRunning(new AbortController());
  const question = { role: "user", content };
  show("user", content);
  const targets = { reasoning: show("reasoning"), token: show("assistant") };
  const timeline = new Timeline((await config).budget);
  try {
    const body = { messages: [...history, question], stream: true };
    // [storage:start]
    // The service has the history.
    Object.assign(body, { messages: [question], conversation_id: await currentConversation(content) });
    // [storage:end]
    const response = await request("POST", "v1/chat", body, running.signal);
    const { finish_reason } = await readEvents(response, (name, data) => {
      const box = $("messages");
      const following = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
      targets[name]?.append(data.text);
      if (following) box.scrollTop = box.scrollHeight;
      timeline.note(name, data);
    });
    history.push(question, { role: "assistant", content: targets.token.textContent });
    if (finish_reason !== "stop") show("note", `The model stopped early: ${finish_reason}.`);
    timeline.end("done");
  } catch (error) {
    const outcome = running.signal.aborted ? "stopped" : error.code || "connection_lost";
    if (outcome === "stopped") show("note", "Stopped. A tool with a side effect finishes if it had started.");
    else show("error", `${outcome}: ${error.message}`);
    timeline.end(outcome);
    if (outcome === "unauthorized") $("prompt").value ||= content;
  } finally {
    setRunning(null);
    // A button that is disabled drops the focus.
    const lost = document.activeElement === document.body || document.activeElement.disabled;
    if (lost && matchMedia("(pointer: fine)").matches) $("prompt").focus();
  }
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("prompt").value.trim();
  if (running || !content) return;
  $("prompt").value = "";
  ask(content);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
});
$("scenarios").addEventListener("click", ({ target }) => {
  if (target.dataset.prompt) ask(target.dataset.prompt);
});
setUpConversations(show); // [storage]
$("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());
