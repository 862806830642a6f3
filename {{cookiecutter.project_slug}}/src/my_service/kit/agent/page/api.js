// Calls to the service. EventSource cannot POST or send a key, so streams are read by hand.

const PATIENCE_MS = 15_000;

// Every failure of a call. It has a `status` only if the service, or a proxy, has replied.
export class Problem extends Error {
  constructor({ code, status, detail = "" }) {
    super(typeof detail === "string" ? detail : JSON.stringify(detail));
    Object.assign(this, { code, status });
  }
}

// Bound to one key for life, so work that began under a key can never go on under the next.
export class Client {
  #key;

  constructor(key) {
    this.#key = key;
  }

  // Gives up if the service is silent for too long. Returns null for a reply with no body.
  async json(method, path, options = {}) {
    const signals = [AbortSignal.timeout(PATIENCE_MS), options.signal].filter(Boolean);
    const signal = AbortSignal.any(signals);
    const response = await this.#request(method, path, { ...options, signal });
    return response.status === 204 ? null : response.json().catch(unreachable);
  }

  // Resolves once the service has accepted the request, to an iterator of {id, name, data}.
  async events(method, path, options) {
    return readEvents(await this.#request(method, path, options));
  }

  async #request(method, path, { body, headers, signal }) {
    if (/[^ -~]/.test(this.#key)) throw new Problem({ code: "unsendable_key" });
    headers = { "content-type": "application/json", ...headers };
    if (this.#key) headers.authorization = `Bearer ${this.#key}`;
    const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
    const response = await fetch(path, options).catch(unreachable);
    if (response.ok) return response;
    const { status } = response;
    if (status === 401) throw new Problem({ status, code: this.#key ? "wrong_key" : "no_key" });
    const problem = await response.json().catch(() => ({})); // A proxy's error is not JSON.
    throw new Problem({ code: `http_${status}`, ...problem, status });
  }
}

function unreachable() {
  throw new Problem({ code: "unreachable" });
}

// It only ends by throwing. The caller stops at the event that it knows to be the last.
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let piece; !(piece = await read()).done; ) {
    const frames = (rest + piece.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      const [, id, name, json] = frame.match(/^(?:id: (\d+)\n)?event: (.+?)\ndata: (.*)$/s) ?? [];
      if (name) yield { id, name, data: JSON.parse(json) };
    }
  }
  throw new Problem({ code: "connection_lost" });
}
