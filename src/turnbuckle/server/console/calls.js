// Pending calls, and the means to answer them.

import { post } from "./api.js";
import { argumentsOf, attempt, badge, chips, exact, facts, fill, form, h, link, literal, prose, time } from "./dom.js";

const DONE = { approved: "Approved", denied: "Denied", outcome: "Outcome reported" };

const selectAll = (event) => event.target.select();

/** New cards go last and settled ones stay, so that no other Approve ever moves under the pointer. */
export function callList(me) {
  const element = h("div.cards");
  const cards = new Map();

  function update(sessions) {
    const waiting = new Set();
    for (const session of sessions) {
      for (const call of session.calls) {
        const key = `${call.id} ${session.session_id}`;
        waiting.add(key);
        if (!cards.has(key)) element.append(cards.set(key, card(me, session, call)).get(key).element);
      }
    }
    for (const [key, each] of cards) each.waits(waiting.has(key));
  }

  return { element, update };
}

function card(me, session, call) {
  const handoff = call.kind === "handoff";
  const actions = h("div.actions");
  const outcome = h("p.outcome", { role: "status", tabindex: -1 });
  const element = h(
    "article.card",
    { "aria-label": `Call to ${call.tool_name}` },
    h(
      "div.heading",
      h("h2", exact(call.tool_name)),
      badge(call.kind.replace("_", " ")),
      h("span.aside", session.agent && [link("sessions", session.session_id), " · "], call.asked_at && time(call.asked_at)),
    ),
    handoff
      ? h("textarea.exact", { readonly: true, rows: 8, "aria-label": "Prompt to copy", onfocus: selectAll }, call.args.prompt)
      : argumentsOf(call.args),
    facts([
      ["Effects", chips(call.effects)],
      ["Targets", chips(call.targets)],
      ["Why it asks", prose(call.reason)],
      ["Agent", [session.agent, ...(call.path ?? [])].filter(Boolean).map((name, i) => [i > 0 && " → ", exact(name)])],
      ["Prompt", session.prompt && prose(session.prompt)],
      ["Details", call.metadata && literal(call.metadata)],
      [new Date(call.expires_at) < new Date() ? "Expired" : "Expires", call.expires_at && time(call.expires_at)],
    ]),
    h("footer", actions, outcome),
  );
  let answered = false;

  function settle(text) {
    actions.hidden = Boolean(text);
    element.classList.toggle("settled", Boolean(text));
    if (outcome.textContent !== text) outcome.textContent = text;
  }

  async function send(answer) {
    const after = await post("answers", { session_id: session.session_id, answers: { [call.id]: answer } });
    answered = true;
    settle(`${DONE[answer.kind]}.${after.pending.length ? " The turn goes on when its other calls are answered." : ""}`);
    outcome.focus();
    dispatchEvent(new Event("answered"));
  }

  function ask(label, input, submit, ...buttons) {
    const back = () => choose().querySelector("button").focus();
    const element = form(
      "form.answer",
      (button) => send(submit(input.value.trim(), button)),
      h("label", label, input),
      buttons,
      h("button.quiet", { type: "button", onclick: back }, "Back"),
    );
    element.addEventListener("keydown", (event) => event.key === "Escape" && back());
    fill(actions, element);
    input.focus();
  }

  // The second click of a double click may land on a question that has only just appeared.
  const approve = (event) => event.detail < 2 && attempt(actions, () => send({ kind: "approved" }));
  const deny = () =>
    ask(
      "Reason, for the model",
      h("input", { autocomplete: "off" }),
      (text) => ({ kind: "denied", message: text || null }),
      h("button.danger", "Deny"),
    );
  const report = () =>
    ask(
      handoff ? "The reply" : "What happened, for the model",
      h("textarea", { required: true, rows: 3 }), // a pasted result keeps its lines
      (value, button) => ({ kind: "outcome", value, failed: button.name === "failed" }),
      h("button.primary", handoff ? "Send" : "It succeeded"),
      !handoff && h("button", { name: "failed" }, "It failed"),
    );

  function choose() {
    if (!me.scopes.includes("approve")) return fill(actions, h("span.muted", "This token may not answer calls."));
    const button = (selector, onclick, label) => h(selector, { onclick }, label);
    const approval = call.kind === "approval";
    return fill(
      actions,
      approval
        ? button("button.primary", approve, "Approve")
        : button("button.primary", report, handoff ? "Paste the reply…" : "Report outcome…"),
      call.kind === "outcome_unknown" && button("button", approve, "Run it again"),
      button("button", deny, call.kind === "outcome_unknown" ? "Don’t repeat…" : "Deny…"),
    );
  }

  choose();
  return { element, waits: (yes) => answered || settle(yes ? "" : "No longer waiting.") };
}
