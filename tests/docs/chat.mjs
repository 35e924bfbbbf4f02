// Runs example.js with the makers' own chat clients, sends one message, and prints the conversation.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const require = createRequire(`${process.argv[2]}/`);
const { AbstractChat, DefaultChatTransport } = require("ai7");
const { HttpAgent } = require("@ag-ui/client");

// React's hook only adds rendering to this class.
function useChat(options) {
  const state = {
    messages: [],
    pushMessage: (message) => state.messages.push(message),
    replaceMessage: (index, message) => (state.messages[index] = message),
    snapshot: structuredClone,
  };
  return new (class extends AbstractChat {})({ ...options, state });
}

const given = { useChat, DefaultChatTransport, HttpAgent, threadId: crypto.randomUUID(), token: "only-for-this-example" };
const code = `${readFileSync("example.js", "utf8")}; return typeof chat === "undefined" ? agent : chat;`;
const client = new Function(...Object.keys(given), code)(...Object.values(given));
const text = "Refund 30 on A-17";
if (client instanceof HttpAgent) {
  client.addMessage({ id: "m1", role: "user", content: text });
  await client.runAgent();
} else {
  await client.sendMessage({ text });
}
console.log(JSON.stringify(client.messages));
