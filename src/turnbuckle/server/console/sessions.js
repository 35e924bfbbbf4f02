// The list of sessions, and one session with its timeline.

import { follow, get, post, repeat } from "./api.js";
import { callList } from "./calls.js";
import { attempt, badge, empty, exact, facts, fill, form, h, link, prose, table, time } from "./dom.js";
import { timeline } from "./timeline.js";

export function sessionsPage({ me, signal }) {
  const list = h("div");
  let shown;
  repeat(signal, 2000, async () => {
    const found = await get("sessions", {}, signal).catch(() => null);
    if (!found || JSON.stringify(found) === shown) return;
    shown = JSON.stringify(found);
    const rows = found.sessions.map((row) => [
      link("sessions", row.session_id),
      row.agent && exact(row.agent),
      badge(row.status),
      row.message_count,
      time(row.updated_at),
    ]);
    const focused = list.contains(document.activeElement) && document.activeElement.href;
    fill(
      list,
      rows.length ? table(["Session", "Agent", "Status", "Messages", "Updated"], rows) : empty("No sessions yet."),
      found.more && h("p.muted", `These are the latest ${rows.length}.`),
    );
    [...list.querySelectorAll("a")].find((anchor) => anchor.href === focused)?.focus();
  });

  const agent = h("select", { "aria-label": "Agent" }, me.agents.map((name) => h("option", { value: name }, name)));
  async function start(prompt) {
    const session = await post("turns", { agent: agent.value, prompt });
    location.hash = `sessions/${encodeURIComponent(session.session_id)}`;
  }
  return [h("h1", "Sessions"), me.scopes.includes("run") && promptBox("Start a session", start, agent), list];
}

function promptBox(label, send, extra) {
  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    element.requestSubmit();
  }
  const text = h("textarea", { rows: 2, required: true, "aria-label": "Prompt", placeholder: label, onkeydown });
  async function submit() {
    await send(text.value);
    text.value = "";
  }
  const hint = h("span.muted.hint", "Enter sends. Shift+Enter adds a line.");
  const element = form("form.prompt", submit, text, h("div.row", hint, extra, h("button.primary", "Send")));
  return element;
}

export function sessionPage({ me, signal, id }) {
  const [status, summary, controls, trouble] = [h("span"), h("div.summary"), h("div.actions"), h("div")];
  const [story, calls, failure] = [timeline(), callList(me), h("div")];
  const box = promptBox("Send a prompt", (prompt) => post("turns", { session_id: id, prompt }));
  box.hidden = true;
  let handoffs = [];

  function show(session) {
    const mayRun = me.scopes.includes("run") && !session.caller;
    const control = (label, path, statuses) =>
      mayRun &&
      statuses.includes(session.status) &&
      h("button", { onclick: () => attempt(controls, () => post(path, { session_id: id })) }, label);
    const { requests, input_tokens, output_tokens, cost } = session.usage;
    fill(status, badge(session.status));
    fill(
      summary,
      facts([
        ["Agent", session.agent && exact(session.agent)],
        ["Runtime", session.runtime && exact(session.runtime)],
        ["Requests", requests.toLocaleString()],
        ["Tokens", `${input_tokens.toLocaleString()} in, ${output_tokens.toLocaleString()} out`],
        ["Cost", cost === null ? "No price known" : `$${Number(cost).toFixed(4)}`],
        ["Audit", link("receipts", id, "Receipts")],
        ["Called by", session.caller && link("sessions", session.caller)],
        ["Handoffs", handoffs.map((child) => [link("sessions", child.session_id, exact(child.agent ?? "agent")), " "])],
      ]),
    );
    fill(controls, control("Resume", "resume", ["open", "failed"]), control("Cancel turn", "cancel", ["running", "open", "suspended"]));
    fill(failure, session.error && h("div.error", { role: "alert" }, prose(session.error)));
    calls.update([{ session_id: session.caller ?? id, calls: session.pending }]);
    box.hidden = !mayRun || session.status === "suspended"; // which would refuse a prompt
  }

  let latest;
  async function findHandoffs() {
    const found = await get("sessions", { parent_id: id }, signal).catch(() => null);
    if (!found || found.sessions.length === handoffs.length) return;
    handoffs = found.sessions;
    show(latest);
  }

  function onEvent(kind, data) {
    story.take(kind, data);
    if (kind !== "session") return;
    show((latest = data));
    findHandoffs();
  }
  follow(id, signal, onEvent, (message) => fill(trouble, message && h("div.error", { role: "alert" }, prose(message))));

  // New content keeps the end in view only for someone who was already there.
  const body = h("div.session", story.element, calls.element, failure, box);
  let height = 0;
  const growth = new ResizeObserver(() => {
    const total = document.documentElement.scrollHeight;
    if (scrollY + innerHeight >= height - 80) scrollTo(0, total);
    height = total;
  });
  growth.observe(body);
  signal.addEventListener("abort", () => growth.disconnect());

  return [h("div.heading", h("h1", exact(id)), status, controls), trouble, summary, body];
}
