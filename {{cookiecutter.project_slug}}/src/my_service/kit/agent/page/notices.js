// Failures that the user can act on, just above the message box. Each topic has at most one.

import { $, button, element } from "./dom.js";

const shown = new Map();

export function notify(topic, text, retry) {
  dismiss(topic);
  // Two calls often fail for one reason, such as a wrong key. Say it once.
  for (const [other, notice] of shown) if (notice.firstChild.textContent === text) dismiss(other);
  const notice = element("div", "notice", $("notices"));
  element("p", "", notice, text);
  shown.set(topic, notice);
  if (retry) {
    button("Retry", notice, () => {
      dismiss(topic);
      retry();
    });
  }
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}
