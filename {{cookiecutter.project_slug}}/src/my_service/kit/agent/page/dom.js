export const $ = (id) => document.getElementById(id);

// Adds an element to `parent`. `text` goes in as a text node, so it can never become markup.
export function element(tag, className, parent, text = "") {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(made);
}

export function button(label, parent, onClick) {
  const made = element("button", "", parent, label);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}
