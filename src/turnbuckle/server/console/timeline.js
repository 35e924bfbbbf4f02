// A session's story, told from its journal. Live text shows as a draft until its message is on record.

import { parse } from "./api.js";
import { argumentsOf, badge, exact, fill, h, literal, prose, time } from "./dom.js";

const shown = (value) => (typeof value === "string" ? prose(value) : literal(value ?? null));

export function timeline() {
  const list = h("ol.timeline");
  const draft = h("div.said.draft", { hidden: true });
  const calls = new Map();
  const questions = new Map();
  let [agent, recorded, written, drawing] = ["Agent", "", "", false];

  const add = (selector, ...children) => list.appendChild(h(`li.${selector}`, children));
  const said = (selector, who, content) => add(`said.${selector}`, h("div.who", who), content);
  const note = (...children) => add("note", children);

  /** The steps of one call gather under it. Calls made from inside a tool have no message of their own. */
  function stepsOf(id, name, args) {
    if (args || !calls.has(id)) {
      calls.set(id, h("div.steps"));
      add("call", h("div.who", "Tool call ", exact(name)), args, calls.get(id));
    }
    return calls.get(id);
  }
  const step = (id, name, word, ...content) => stepsOf(id, name).append(h("div.step", badge(word), h("div", content)));

  function result(part) {
    const steps = stepsOf(part.tool_call_id, part.tool_name);
    if (steps.querySelector(".result")) return;
    const label = part.part_kind === "retry-prompt" ? "retry" : "result";
    steps.append(h("div.step.result", badge(label), h("div", shown(part.content))));
  }

  function call(part) {
    let args = part.args ?? {};
    try {
      if (typeof args === "string") args = parse(args);
    } catch {
      // The model wrote something that is not JSON, which is shown as it is.
    }
    stepsOf(part.tool_call_id, part.tool_name, args?.constructor === Object ? argumentsOf(args) : literal(args));
  }

  const attachment = (item) => h("span.chip", exact(item.identifier ?? item.url ?? item.media_type ?? item.kind));
  const folded = (label, text) => add("note", h("details", h("summary", label), prose(text)));
  const parts = {
    "user-prompt": ({ content }) =>
      said("user", "Prompt", [content].flat().map((item) => (typeof item === "string" ? prose(item) : attachment(item)))),
    "system-prompt": ({ content }) => folded("System prompt", content),
    "retry-prompt": (part) => (part.tool_name ? result(part) : folded("Asked to try again", part.content)),
    text: ({ content }) => said("model", exact(agent), prose(content)),
    thinking: ({ content }) => content && folded("Thinking", content),
    file: ({ content }) => said("model", exact(agent), attachment(content)),
    "tool-call": call,
    "native-tool-call": call,
    "tool-return": result,
    "native-tool-return": result,
  };

  const entries = {
    turn_started(entry) {
      agent = entry.agent ?? "Agent";
      add("turn", time(entry.started_at), " · on ", exact(entry.runtime));
    },
    turn_resumed: ({ runtime }) => note("Resumed on ", exact(runtime)),
    turn_ended: ({ status }) => status !== "completed" && note("The turn ended: ", badge(status)),
    message({ message }) {
      for (const part of message.parts) parts[part.part_kind]?.(part);
      if (message.kind !== "response") return;
      recorded = message.parts.map((part) => (part.part_kind === "text" ? part.content : "")).join("");
    },
    asked(entry) {
      for (const question of entry.questions) {
        questions.set(question.id, [entry.tool_call_id, question.tool_name]);
        step(...questions.get(question.id), "asked", prose(question.reason));
      }
    },
    answered({ question_id, answer }) {
      const word = answer.kind === "outcome" ? "reported" : answer.kind;
      step(...questions.get(question_id), word, "by ", exact(answer.by ?? "someone unnamed"));
    },
    intent: (entry) => step(entry.tool_call_id, entry.tool_name, "allowed", exact(entry.allowed_by)),
    receipt: ({ receipt }) =>
      step(receipt.tool_call_id, receipt.tool_name, receipt.status, `Receipt ${receipt.sequence}`, receipt.reason && prose(receipt.reason)),
    late_outcome: (entry) => step(entry.tool_call_id, entry.tool_name, entry.status, "It ended after the turn had given up on it."),
    call_finished: (entry) => result(entry.result),
  };

  function live({ event_kind, index, part, delta }) {
    if (event_kind === "stream_reset" || (event_kind === "part_start" && index === 0)) written = "";
    if (event_kind === "part_start" && part.part_kind === "text") written += part.content;
    if (delta?.part_delta_kind === "text") written += delta.content_delta;
  }

  function draw() {
    drawing = false;
    draft.hidden = recorded.startsWith(written);
    fill(draft, !draft.hidden && [h("div.who", exact(agent)), prose(written)]);
  }

  function take(kind, data) {
    if (kind === "entry") entries[data.entry]?.(data);
    else if (kind === "live") live(data);
    else if (kind === "gap") written = "… ";
    else if (kind === "session" && data.status !== "running") written = "";
    else if (kind === "reset") {
      fill(list);
      calls.clear();
    }
    if (!drawing) drawing = requestAnimationFrame(draw);
  }

  return { element: h("div", list, draft), take };
}
