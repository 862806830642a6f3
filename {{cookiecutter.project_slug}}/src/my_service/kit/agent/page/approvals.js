// Asks the user whether a tool may run. The run restarts when all are answered, which removes this.

import { button, element } from "./dom.js";
import { explain } from "./explain.js";

export function askForApproval(call, parent, thread) {
  const card = element("fieldset", "approval", parent);
  element("legend", "", card, `Run ${call.name}?`);
  // As the tool will get them. Parsing them to look nicer could round a number or drop a key.
  element("pre", "", card, call.arguments).dir = "ltr";
  const choices = element("div", "choices", card);
  const status = element("p", "note", card);

  function settle(text) {
    choices.hidden = true;
    status.textContent = text;
  }

  async function decide(approved) {
    card.disabled = true;
    try {
      await thread.decide(call.id, approved);
      settle(approved ? "Approved." : "Refused.");
    } catch (error) {
      if (error.status === 409) settle("This was answered elsewhere, or has expired.");
      else status.textContent = explain(error);
    }
    card.disabled = false;
  }

  button("Approve", choices, () => decide(true)).className = "primary";
  button("Refuse", choices, () => decide(false));
  thread.isWaiting(call.id).then(
    (waiting) => waiting || choices.hidden || settle("This has been answered."),
    () => {}, // Then the buttons stay. The service refuses an answer that comes too late.
  );
}
