// Calls to the service. EventSource cannot POST or send a key, so streams are read by hand.

export class Problem extends Error {
  constructor({ code, detail }) {
    super(detail);
    this.code = code;
  }
}

export async function request(method, path, body, signal) {
  const headers = { "content-type": "application/json" };
  const key = document.getElementById("key").value.trim();
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const fallback = { code: `http_${response.status}`, detail: response.statusText };
  throw new Problem({ ...fallback, ...(await response.json().catch(() => ({}))) });
}

// Calls `onEvent` until `done`, and returns that event's data. Anything else throws.
export async function readEvents(response, onEvent) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const frames = (rest + piece.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      const [, name, json] = frame.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
      if (name === "done") return JSON.parse(json);
      if (name === "error") throw new Problem(JSON.parse(json));
      if (name) onEvent(name, JSON.parse(json));
    }
  }
  throw new Error("the connection closed before the answer was finished");
}
