// The only place where the model's text becomes markup. A model can be talked into writing
// anything, so raw HTML stays text, and an image becomes a link: fetching it would send whatever
// its URL holds to a stranger.

import markdownit from "./vendor/markdown-it.esm.min.mjs";

const parser = markdownit({ html: false, breaks: true, linkify: true });
const { escapeHtml } = parser.utils;
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.linkify.set({ fuzzyLink: false }); // Or "main.py" would be a link.
parser.renderer.rules.image = (tokens, index) => {
  const url = tokens[index].attrGet("src");
  const label = escapeHtml(`Image: ${tokens[index].content || url}`);
  return url ? `<a href="${escapeHtml(url)}">${label}</a>` : label;
};
// The page's content security policy refuses the `style` attribute that aligns a table's cell.
parser.core.ruler.push("align_by_class", ({ tokens }) => {
  for (const token of tokens) {
    const style = token.attrGet("style");
    if (style) token.attrs = [["class", style.replace("text-align:", "align-")]];
  }
});

function render(source) {
  const template = document.createElement("template");
  template.innerHTML = parser.render(source);
  const all = (selector) => template.content.querySelectorAll(selector);
  for (const link of all("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const block of template.content.children) block.dir = "auto";
  for (const code of all("pre, code")) code.dir = "ltr";
  return [...template.content.childNodes];
}

// Splits off the last two blocks. More text can change the last, or join it to the one before.
function splitOffOpenBlocks(source) {
  const starts = parser.parse(source, {}).filter((token) => token.level === 0 && token.map);
  const line = starts.at(-2)?.map[0] ?? 0;
  const lines = source.split(/(?<=\n|\r(?!\n))/);
  return [lines.slice(0, line).join(""), lines.slice(line).join("")];
}

// Text that arrives in pieces. Drawing all of it for each piece would take quadratic time, so a
// finished block is drawn once, and only the open blocks are drawn again.
export class Markdown {
  source = "";
  #box;
  #open = "";
  #openNodes = [];
  #timer = null;
  #pause = 0;

  constructor(box) {
    this.#box = box;
  }

  append(text) {
    this.source += text;
    this.#open += text;
    this.#timer ??= setTimeout(() => this.#draw(), this.#pause);
  }

  // Draws the whole once more, because a link may be defined far from where it is used.
  end() {
    clearTimeout(this.#timer);
    const [nodes, drawn] = [render(this.source), this.#box.childNodes];
    const same = nodes.length === drawn.length && nodes.every((n, i) => n.isEqualNode(drawn[i]));
    if (!same) this.#box.replaceChildren(...nodes); // Replacing them drops the user's selection.
  }

  #draw() {
    const began = performance.now();
    const [finished, open] = splitOffOpenBlocks(this.#open);
    for (const node of this.#openNodes) node.remove();
    [this.#open, this.#openNodes] = [open, render(open)];
    this.#box.append(...render(finished), ...this.#openNodes);
    // One block can be huge, such as a listing. The longer it is, the less often it is drawn.
    this.#pause = Math.max(40, open.length / 100, 10 * (performance.now() - began));
    this.#timer = null;
  }
}
