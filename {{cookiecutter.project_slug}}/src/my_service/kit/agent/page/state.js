// All that outlives a reload, in one record that belongs to one key and one browser tab.
// A new key gets a new record, so nothing of the old key's can be shown or sent under it.

const NAME = `chat ${location.pathname}`; // Several services may share an origin.

const blank = (key) => ({
  key,
  accepted: false, // Whether the service has ever accepted this key.
  draft: "",
  // The message that the service may or may not have: its `text`, its idempotency `id`, its
  // `position` among the questions, and whether it has been `givenBack` to the message box.
  outbox: null,
  messages: [],
  conversation: "", // [storage]
});

export let state = { ...blank(""), ...read() };

export function update(changes) {
  Object.assign(state, changes);
  // If the messages have outgrown the browser's quota, the rest is still worth keeping.
  if (!write(state)) write({ ...state, messages: [] });
}

export function changeKey(key) {
  // Someone who is only correcting a missing or mistyped key keeps the text that they wrote.
  const draft = state.accepted ? "" : state.draft || state.outbox?.text || "";
  state = blank(key);
  update({ draft });
}

// A browser can be set to refuse both of these. The page then works, and forgets at a reload.
function read() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME));
  } catch {
    return null;
  }
}

function write(record) {
  try {
    sessionStorage.setItem(NAME, JSON.stringify(record));
    return true;
  } catch {
    return false;
  }
}
