// The picker for stored conversations.

import { request } from "./api.js";

const picker = document.getElementById("conversation");
const json = async (...call) => (await request(...call)).json();

export async function currentConversation(title) {
  if (!picker.value) {
    const { id } = await json("POST", "v1/conversations");
    picker.add(new Option(title.slice(0, 80), id, true, true), 1);
  }
  return picker.value;
}

export function setUpConversations(show) {
  let next = null;
  const older = document.getElementById("older");
  const orExplain = (action) => () => action().catch((error) => show("error", error.message));

  async function list() {
    const page = await json("GET", `v1/conversations${next ? `?cursor=${next}` : ""}`);
    for (const { id, title } of page.conversations) picker.add(new Option(title || "Empty", id));
    next = page.next;
    older.hidden = !next;
  }

  async function open() {
    const id = picker.value;
    const { messages } = id ? await json("GET", `v1/conversations/${id}`) : { messages: [] };
    if (id !== picker.value) return;
    for (const old of document.querySelectorAll("#messages p:not(#empty)")) old.remove();
    document.getElementById("empty").hidden = false;
    for (const { role, content, unanswered } of messages) {
      if (role === "user" || role === "assistant") show(role, content);
      if (unanswered) show("note", "No answer is stored for this.");
    }
  }

  async function reload() {
    [picker.length, next] = [1, null];
    await list().catch(() => {}); // The key may not have been typed yet.
  }

  picker.addEventListener("change", orExplain(open));
  older.addEventListener("click", orExplain(list));
  document.getElementById("key").addEventListener("change", reload);
  document.getElementById("delete").addEventListener("click", orExplain(async () => {
    if (!picker.value || !confirm("Delete this conversation?")) return;
    await request("DELETE", `v1/conversations/${picker.value}`);
    picker.selectedOptions[0].remove();
    await open();
  }));
  reload();
}
