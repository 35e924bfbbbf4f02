// A session's story, told from its journal. Live text shows as a draft until its message is on record.

import { parse } from "./api.js";
import { badge, fill, h, link, time } from "./dom.js";
import { argumentsOf, exact, literal, markdown, phrase, prose } from "./text.js";

const shown = (value) => (typeof value === "string" ? prose(value) : literal(value ?? null));

/** With `raw`, the model's text is shown as it was written, and not as Markdown. */
export function timeline({ raw }) {
  const list = h("ol.timeline");
  const draft = h("div.said.draft", { hidden: true });
  const calls = new Map();
  const questions = new Map();
  const linked = new Set();
  let [agent, person, recorded, written, drawing] = ["Agent", null, "", "", false];
  /** An end user is not sent a response that hooks may have changed, and reads the turn's output instead. */
  let isWithheld = false;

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

  function answerStep(questionId, word, { by, always, override_args }) {
    if (!questions.has(questionId)) return;
    const terms = [
      always && ", who chose to always allow it",
      override_args && [", with changes", argumentsOf(override_args)],
    ];
    step(...questions.get(questionId), word, "by ", phrase(by ?? "someone unnamed"), terms);
  }

  function linkDelegations(delegations) {
    for (const { session_id, tool_call_id, agent } of delegations) {
      if (linked.has(session_id) || !calls.has(tool_call_id)) continue;
      linked.add(session_id);
      const to = link("sessions", session_id, "The session of ", exact(agent ?? "the delegate"));
      calls.get(tool_call_id).prepend(h("div.step", badge("delegated"), h("div", to)));
    }
  }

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
      said(
        "user",
        phrase(person ?? "User"),
        [content].flat().map((item) => (typeof item === "string" ? prose(item) : attachment(item))),
      ),
    "system-prompt": ({ content }) => folded("System prompt", content),
    "retry-prompt": (part) => (part.tool_name ? result(part) : folded("Asked to try again", part.content)),
    text: ({ content }) => said("model", phrase(agent), (raw ? prose : markdown)(content)),
    thinking: ({ content }) => content && folded("Thinking", content),
    file: ({ content }) => said("model", phrase(agent), attachment(content)),
    "tool-call": call,
    "native-tool-call": call,
    "tool-return": result,
    "native-tool-return": result,
  };

  const entries = {
    turn_started(entry) {
      [agent, person] = [entry.agent ?? "Agent", entry.principal?.id];
      add("turn", time(entry.started_at), " · on ", exact(entry.runtime));
    },
    turn_resumed: ({ runtime }) => note("Resumed on ", exact(runtime)),
    turn_ended({ status, output = null }) {
      if (status !== "completed") note("The turn ended: ", badge(status));
      if (output === null || !isWithheld) return;
      if (typeof output === "string") parts.text({ content: (recorded = output) });
      else said("model", phrase(agent), literal(output));
    },
    message({ message }) {
      if (!list.firstChild) add("turn", "Copied from an earlier conversation");
      for (const part of message.parts) parts[part.part_kind]?.(part);
      if (message.kind !== "response") return;
      isWithheld = !message.parts.length;
      recorded = message.parts.map((part) => (part.part_kind === "text" ? part.content : "")).join("");
    },
    asked(entry) {
      for (const question of entry.questions) {
        questions.set(question.id, [entry.tool_call_id, question.tool_name]);
        step(...questions.get(question.id), "asked", prose(question.reason));
      }
    },
    voted: ({ question_id, approval }) => answerStep(question_id, "voted", approval),
    answered: ({ question_id, answer }) =>
      answerStep(question_id, answer.kind === "outcome" ? "reported" : answer.kind, answer),
    prompt_withdrawn: () => note("That prompt was withdrawn, and the model is no longer shown it."),
    labelled: ({ sources }) => note("Untrusted text came in from ", phrase(sources.join(", ")), "."),
    intent: (entry) => step(entry.tool_call_id, entry.tool_name, "allowed", exact(entry.allowed_by)),
    receipt: ({ receipt }) =>
      step(
        receipt.tool_call_id,
        receipt.tool_name,
        receipt.status,
        `Receipt ${receipt.sequence}`,
        receipt.reason && prose(receipt.reason),
      ),
    late_outcome: (entry) =>
      step(entry.tool_call_id, entry.tool_name, entry.status, "It ended after the turn had given up on it."),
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
    fill(draft, !draft.hidden && [h("div.who", phrase(agent)), prose(written)]);
  }

  function take(kind, data) {
    if (kind === "entry") entries[data.entry]?.(data);
    else if (kind === "live") live(data);
    else if (kind === "gap") written = "… ";
    else if (kind === "session" && data.status !== "running") written = "";
    else if (kind === "reset") {
      fill(list);
      calls.clear();
      linked.clear();
    }
    if (!drawing) drawing = requestAnimationFrame(draw);
  }

  return { element: h("div", list, draft), take, linkDelegations };
}
