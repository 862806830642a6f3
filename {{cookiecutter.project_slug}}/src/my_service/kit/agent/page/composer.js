// The message box. Its text is the draft, which outlives a reload.

import { $ } from "./dom.js";
import { state, update } from "./state.js";

export function setDraft(draft) {
  update({ draft });
  $("prompt").value = draft;
}

// Returns an unsent message to the box, without overwriting what has been typed since.
export function giveBack(text) {
  if (!holds(text)) setDraft(state.draft ? `${text}\n${state.draft}` : text);
}

// Undoes `giveBack`.
export function takeOut(text) {
  if (holds(text)) setDraft(state.draft.slice(text.length + 1));
}

function holds(text) {
  return state.draft === text || state.draft.startsWith(`${text}\n`);
}

$("prompt").addEventListener("input", () => update({ draft: $("prompt").value }));
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
});
