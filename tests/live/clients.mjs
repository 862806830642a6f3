// The real JavaScript clients against the demo. It exits with an error if one of them objects.
import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";
import { Chat } from "@ai-sdk/react";
import { ChatOpenAI } from "@langchain/openai";
import { DefaultChatTransport } from "ai";
import OpenAI from "openai";
import { z } from "zod";

const url = process.argv[2];
const question = { role: "user", content: "Hi" };
const readFile = { name: "read_file", description: "Read.", parameters: { type: "object", properties: {} } };

const openai = new OpenAI({ baseURL: `${url}/v1`, apiKey: "none" });
assert.equal((await openai.models.retrieve("support")).id, "support");
const runner = openai.chat.completions.runTools({
  model: "m",
  stream: true,
  messages: [question],
  tools: [{ type: "function", function: { ...readFile, function: () => "its text" } }],
});
assert.match(await runner.finalContent(), /2 results/);

const langchain = new ChatOpenAI({ model: "m", apiKey: "none", configuration: { baseURL: `${url}/v1` } });
const structured = langchain.withStructuredOutput(z.object({ city: z.string() }));
assert.deepEqual(await structured.invoke("Hi"), { city: "Paris" });
const bound = await langchain.bindTools([{ type: "function", function: readFile }]).invoke("Hi");
assert.deepEqual(bound.tool_calls.map((call) => call.name), ["read_file"]);

// `useChat` is a thin hook over this class.
const chat = new Chat({ transport: new DefaultChatTransport({ api: `${url}/v1/ui/chat` }) });
for (const text of ["Hi", "Again"]) {
  await chat.sendMessage({ text });
  assert.equal(chat.status, "ready", chat.error);
  const [tool, answer] = chat.lastMessage.parts;
  assert.deepEqual([tool.state, answer.state, answer.text], ["output-available", "done", "I have 1 results"]);
}
await chat.sendMessage({ text: "Fail" });
assert.match(chat.error.message, /upstream_error/);

const agent = new HttpAgent({ url: `${url}/v1/ag-ui`, initialMessages: [{ id: "1", ...question }] });
await agent.runAgent({ tools: [readFile] });
const call = agent.messages.flatMap((each) => each.toolCalls ?? []).find((each) => each.function.name === "read_file");
agent.addMessage({ id: "2", role: "tool", toolCallId: call.id, content: "its text" });
await agent.runAgent({ tools: [readFile] });
assert.equal(agent.messages.at(-1).content, "I have 2 results");
