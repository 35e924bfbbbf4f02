// Holds conversations with the makers' own clients, as a page would. Each line on stdin is one action.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(`${process.argv[2]}/`);
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {};

class Page {
  error = null;
  busy = Promise.resolve();
  listeners = new Set();
  cuts = new Set();

  changed() {
    for (const listener of this.listeners) listener();
  }

  // A fetch whose responses `cut` breaks off, as a lost network does.
  fetch = async (url, options) => {
    const response = await fetch(url, options);
    if (!response.body) return response;
    const wire = new TransformStream({
      start: (controller) => void this.cuts.add(() => controller.error(new TypeError("network error"))),
    });
    return new Response(response.body.pipeThrough(wire), response);
  };

  async cut() {
    for (const cut of this.cuts) cut();
    this.cuts.clear();
    await this.busy;
  }

  start(action) {
    this.error = null;
    this.busy = action().catch((error) => (this.error = error.message));
  }

  settled() {
    return this.busy;
  }

  until(words) {
    return new Promise((resolve) => {
      const look = () => JSON.stringify(this.view()).includes(words) && resolve();
      this.listeners.add(look);
      this.busy.then(resolve);
      look();
    });
  }
}

class AiSdkPage extends Page {
  async open(client, url, thread, headers, loadsHistory) {
    const ai = require(client);
    const api = `${url}${client === "ai7" ? "?version=7" : ""}`;
    const messages = loadsHistory ? await (await fetch(`${url}/${thread}`, { headers })).json() : [];
    if (messages.length) await ai.validateUIMessages({ messages });
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => {
        state.messages = [...state.messages, structuredClone(message)];
        this.changed();
      },
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => {
        state.messages = state.messages.with(index, structuredClone(message));
        this.changed();
      },
      snapshot: structuredClone,
    };
    this.chat = new (class extends ai.AbstractChat {})({
      id: thread,
      state,
      transport: new ai.DefaultChatTransport({ api, headers, fetch: this.fetch }),
      onError: (error) => (this.error = error.message),
      onToolCall: () => warnings.push("The browser was asked to run a tool."),
      onFinish: () => this.finished?.(),
      sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
    });
  }

  send(text, files = []) {
    const parts = files.map(({ data, type }) => ({ type: "file", mediaType: type, url: `data:${type};base64,${data}` }));
    this.start(() => this.chat.sendMessage({ text, files: parts }));
  }

  answer(approved, reason) {
    const { id } = this.parts().find((part) => part.state === "approval-requested").approval;
    this.start(async () => {
      const finished = new Promise((resolve) => (this.finished = resolve));
      await this.chat.addToolApprovalResponse({ id, approved, reason });
      await finished;
    });
  }

  // Posts the answer to the first offer at once, whatever else is open and wherever that offer is.
  answerOne(approved) {
    const { id } = this.parts().find((part) => part.state === "approval-requested").approval;
    this.chat.sendAutomaticallyWhen = undefined;
    this.start(async () => {
      await this.chat.addToolApprovalResponse({ id, approved });
      await this.chat.sendMessage();
    });
  }

  reconnect() {
    this.start(() => this.chat.resumeStream());
  }

  regenerate() {
    this.start(() => this.chat.regenerate());
  }

  stop() {
    return this.chat.stop();
  }

  parts() {
    return this.chat.messages.flatMap((message) => message.parts.map((part) => ({ role: message.role, ...part })));
  }

  view() {
    return this.parts().flatMap((part) => {
      if (part.type === "text") return `${part.role}: ${part.text}`;
      if (part.type === "reasoning") return `reasoning: ${part.text}`;
      if (part.type === "file") return `file: ${part.mediaType}`;
      if (part.type === "data-waiting") return part.data.waiting ? "waiting for staff" : [];
      if (part.type === "data-output") return `output: ${JSON.stringify(part.data)}`;
      if (!part.toolCallId) return [];
      const ending = {
        "approval-requested": "offer",
        "output-available": `result: ${part.output}`,
        "output-error": "no result",
        "output-denied": "no result",
      };
      return [`call: ${part.type.slice(5)} ${JSON.stringify(part.input)}`, ending[part.state] ?? []].flat();
    });
  }
}

class AgUiPage extends Page {
  async open(_, url, threadId, headers, loadsHistory) {
    const { HttpAgent } = require("@ag-ui/client");
    this.agent = new HttpAgent({ url, threadId, headers, fetch: this.fetch });
    this.agent.subscribe({
      onMessagesChanged: () => this.changed(),
      onRunErrorEvent: ({ event }) => void (this.error = event.message),
    });
    if (loadsHistory) {
      this.reconnect();
      await this.until("waiting for staff");
    }
  }

  run(parameters) {
    this.start(async () => (this.output = (await this.agent.runAgent(parameters)).result));
  }

  send(text, files = []) {
    const parts = files.map(({ data, type }) => ({ type: "image", source: { type: "data", value: data, mimeType: type } }));
    const content = files.length ? [...parts, { type: "text", text }] : text;
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    this.dismiss(); // The client sends nothing past an open interrupt.
  }

  answer(approved, reason) {
    const payload = { approved, reason };
    this.run({ resume: this.agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload })) });
  }

  answerOne(approved) {
    this.answer(approved);
  }

  dismiss() {
    const resume = this.agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" }));
    this.run(resume.length ? { resume } : undefined);
  }

  reconnect() {
    this.run();
  }

  regenerate() {
    const { messages } = this.agent;
    this.agent.setMessages(messages.slice(0, messages.findLastIndex(({ role }) => role === "user") + 1));
    this.run();
  }

  async stop() {
    this.agent.abortRun();
    await this.busy;
    this.error = null;
  }

  view() {
    const lines = this.agent.messages.flatMap(({ role, content, toolCalls, metadata }) => {
      if (role === "activity") return content.waiting ? "waiting for staff" : [];
      if (role === "tool") return metadata.outcome === "success" ? `result: ${content}` : "no result";
      if (toolCalls) return toolCalls.map((call) => `call: ${call.function.name} ${call.function.arguments}`);
      if (!Array.isArray(content)) return `${role}: ${content}`;
      return content.map((part) => (part.source ? `file: ${part.source.mimeType}` : `${role}: ${part.text}`));
    });
    const output = this.output === undefined ? [] : [`output: ${JSON.stringify(this.output)}`];
    return [...lines, ...this.agent.pendingInterrupts.map(() => "offer"), ...output];
  }
}

const pages = new Map();
for await (const line of createInterface({ input: process.stdin })) {
  const [name, action, ...given] = JSON.parse(line);
  try {
    if (action === "open") pages.set(name, given[0] === "ag-ui" ? new AgUiPage() : new AiSdkPage());
    const page = pages.get(name);
    const late = new Promise((_, reject) => setTimeout(() => reject(new Error(`Still ${JSON.stringify(page.view())}`)), 40_000).unref());
    await Promise.race([page[action](...given), late]);
    console.log(JSON.stringify({ view: page.view(), error: page.error, warnings: warnings.splice(0) }));
  } catch (error) {
    console.log(JSON.stringify({ warnings: [error.stack] }));
  }
}
process.exit();
