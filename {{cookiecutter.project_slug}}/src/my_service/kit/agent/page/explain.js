// Plain words for each failure: what happened, and what to do about it.

const ADVICE = {
  no_key: "This service needs an API key. Enter yours at the top of the page.",
  wrong_key: "The service does not accept this API key. Check it at the top of the page.",
  unsendable_key:
    "The API key holds a character that cannot be sent, such as a curly quote or an invisible " +
    "space. Enter it again, without quotes.",
  unreachable: "The service cannot be reached. Check your connection, and that it is running.",
  connection_lost: "The connection was lost before the answer was finished.",
  overloaded: "The service is busy. Try again in a moment.",
  shutting_down: "The service is restarting. Try again in a moment.",
  context_too_long: "This chat is too long for the model. Start a new one.",
};

// These are followed by the service's own detail.
const HEADLINES = {
  budget_exceeded: "The time for this answer ran out",
  call_timeout: "A call took too long",
  step_limit: "The model used all of its steps without answering",
  usage_limit: "A limit on usage was reached",
  upstream_error: "The model's server failed",
  not_found: "The service cannot find it",
  conflict: "The service cannot do that now",
};

export function explain(error) {
  if (!error.code) reportError(error); // A bug in this page. Put it in the console too.
  if (error.code in ADVICE) return ADVICE[error.code];
  const headline = HEADLINES[error.code] ?? "Something went wrong";
  return `${headline}: ${error.message || `the service replied with status ${error.status}`}.`;
}
