// Connects the controls to the chat. A change of key replaces everything that the old key had.

import { Client } from "./api.js";
import { Chat } from "./chat.js";
import { setDraft } from "./composer.js";
import { Picker } from "./conversations.js"; // [storage]
import { $ } from "./dom.js";
import { explain } from "./explain.js";
import { notify } from "./notices.js";
import { StoredThread } from "./runs.js"; // [storage]
import { changeKey, state, update } from "./state.js";
import { TabThread } from "./thread.js";
import { setBudget } from "./timeline.js";

let client, chat;
let picker; // [storage]

function openKey() {
  client = new Client(state.key);
  setDraft(state.draft);
  // [storage:start]
  picker?.close();
  picker = new Picker(client, (conversation) => startOver({ conversation }));
  // [storage:end]
  openChat();
}

function openChat() {
  chat?.close();
  let thread = new TabThread(client);
  thread = new StoredThread(client, picker); // [storage]
  chat = new Chat(thread, showPhase);
}

function startOver(changes) {
  update({ outbox: null, messages: [], ...changes });
  picker.draw(); // [storage]
  openChat();
}

function showPhase(phase) {
  const busy = ["loading", "sending", "answering"].includes(phase);
  const focused = document.activeElement;
  $("messages").dataset.phase = phase;
  $("messages").ariaBusy = String(busy);
  $("send").disabled = $("scenarios").disabled = phase !== "ready";
  $("stop").disabled = !busy;
  $("threads").disabled = phase === "sending"; // Leaving now would lose track of the message.
  // A button that is disabled drops the focus. On a phone, moving it would open the keyboard.
  if (focused.matches(":disabled") && matchMedia("(pointer: fine)").matches) {
    $("prompt").focus({ preventScroll: true });
  }
}

function readKey() {
  const key = $("key").value.trim();
  if (key === state.key) return;
  changeKey(key);
  openKey();
}

async function loadConfig() {
  try {
    const { name, budget, needs_key, scripted } = await new Client("").json("GET", "page/config");
    document.title = $("name").textContent = name;
    $("key").placeholder = needs_key ? "required" : "not needed";
    $("scripted").hidden = $("scenarios").hidden = !scripted;
    setBudget(budget);
  } catch (error) {
    notify("config", `The page's settings did not load. ${explain(error)}`, loadConfig);
  }
}

$("key").addEventListener("change", readKey);
$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  readKey(); // On some phones, a tap on a button does not take the focus from the key's field.
  chat.send(state.draft);
});
$("scenarios").addEventListener("click", ({ target }) => {
  if (!target.dataset.prompt) return;
  readKey();
  chat.send(target.dataset.prompt);
  $("messages").scrollIntoView({ block: "nearest" });
});
$("new").addEventListener("click", () => {
  update({ conversation: "" }); // [storage]
  startOver({});
});
$("stop").addEventListener("click", () => chat.stop());
document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing) chat.stop();
});

$("starting").remove();
// On a slow connection, the user may have begun to type before this script arrived.
const typed = { key: $("key").value.trim(), draft: $("prompt").value };
if (typed.key && typed.key !== state.key) changeKey(typed.key);
if (typed.draft) update({ draft: typed.draft });
$("key").value = state.key;
openKey();
loadConfig();
