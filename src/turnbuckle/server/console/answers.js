// The ways to answer a call: its buttons, and the form behind each that needs more than a press.

import { parse } from "./api.js";
import { actingButton, attempt, field, openForm, select } from "./controls.js";
import { h, joined } from "./dom.js";
import { draftOf } from "./storage.js";
import { exact } from "./text.js";

const HOUR = 3_600_000;
const LIFETIMES = [
  ["1", "1 hour"],
  ["24", "1 day"],
  ["168", "7 days"],
  ["720", "30 days"],
];

// Each form gives its `fields`, its `buttons`, and `answer(pressedButton)`, which is what the API takes.

function denial(call) {
  const reason = h("input", { autocomplete: "off" });
  return {
    fields: field("Reason, for the model", reason),
    buttons: actingButton("button.danger", call.kind === "outcome_unknown" ? "Don’t repeat" : "Deny"),
    answer: () => ({ kind: "denied", message: reason.value.trim() || null }),
  };
}

function report(call) {
  const isReply = call.kind === "handoff";
  const text = h("textarea", { required: true, rows: 3 }); // a pasted result keeps its lines
  return {
    fields: field(isReply ? "The reply" : "What happened, for the model", text),
    buttons: [
      actingButton("button.primary", isReply ? "Send" : "It succeeded"),
      !isReply && actingButton("button", "It failed", { name: "failed" }),
    ],
    answer: (button) => ({ kind: "outcome", value: text.value.trim(), failed: button.name === "failed" }),
  };
}

/** A string is edited as it is, and any other value as JSON. One that is left alone is sent back exactly. */
function argumentEditor([name, value]) {
  const isText = typeof value === "string";
  const written = isText ? value : JSON.stringify(value, null, 2);
  const rows = Math.min(12, written.split("\n").length + Math.floor(written.length / 80));
  const control = h(rows > 1 ? "textarea.exact" : "input.exact", { rows, autocomplete: "off", spellcheck: "false" });
  control.value = written;
  const untouched = control.value; // The control may have changed the line endings.
  const isChanged = () => control.value !== untouched;
  function read() {
    if (!isChanged()) return value;
    if (isText) return value.includes("\r\n") ? control.value.replaceAll("\n", "\r\n") : control.value;
    try {
      return parse(control.value);
    } catch {
      throw new Error(`${name} must be JSON, such as 40, true, "text" or ["a", "b"].`);
    }
  }
  return { name, isChanged, read, element: field(exact(name), control) };
}

function edit(call) {
  const editors = Object.entries(call.args).map(argumentEditor);
  return {
    fields: [
      editors.map(({ element }) => element),
      h("p.muted", "The rules judge the changed call afresh, and any votes so far no longer count."),
    ],
    buttons: actingButton("button.primary", "Approve with changes"),
    answer() {
      if (!editors.some(({ isChanged }) => isChanged()))
        throw new Error("Nothing is changed. Go back to approve it as it is.");
      return { kind: "approved", override_args: Object.fromEntries(editors.map(({ name, read }) => [name, read()])) };
    },
  };
}

function always(call, { me, tenant }) {
  const everywhere = ["tenant", tenant ? `Every session of ${tenant}` : "Every session that has no tenant"];
  const scope = select({}, [["session", "This session"], ...(me.sees === "own" ? [] : [everywhere])]);
  const hours = select({}, LIFETIMES, "24");
  const covered = call.targets?.length
    ? [" on ", joined(call.targets.map(exact), ", "), ", whatever its other arguments,"]
    : " with exactly these arguments";
  return {
    fields: [
      h("p", "This call runs now, and ", exact(call.tool_name), covered, " will not ask again."),
      h("div.pair", field("Where", scope), field("For how long", hours)),
    ],
    buttons: actingButton("button.primary", "Approve and allow"),
    answer: () => ({
      kind: "approved",
      always: { scope: scope.value, expires_at: new Date(Date.now() + hours.value * HOUR) },
    }),
  };
}

const FORMS = { denial, report, edit, always };

/** Each button's name and label, in order. "approve" acts at once, and the others open their form. */
function choicesFor({ call, status }, me) {
  const mayApprove = status !== "expired" && !call.votes?.some((vote) => vote.by === me.name);
  const deny = ["denial", "Deny…"];
  if (call.kind === "outcome_unknown") {
    return [["report", "Report outcome…"], mayApprove && ["approve", "Run it again"], ["denial", "Don’t repeat…"]];
  }
  if (call.kind !== "approval")
    return [["report", call.kind === "handoff" ? "Paste the reply…" : "Report outcome…"], deny];
  if (!mayApprove) return [deny];
  const grantWouldHelp = !(call.reviews?.length || call.repeats || call.over_budget?.length);
  return [
    ["approve", call.repeats ? "Run it again" : "Approve"],
    deny,
    Object.keys(call.args).length > 0 && ["edit", "Edit…"],
    grantWouldHelp && ["always", "Always allow…"],
  ];
}

/** The controls of one card. `send(answer)` throws if the answer is refused, and what was typed then stays. */
export function answerControls(me, card, send) {
  const { call } = card;
  const draft = draftOf(me, card.session_id, call.id);
  const [row, buttons] = [h("div.actions"), new Map()];
  const element = h("div.answers", row);

  function open(name) {
    const { answer, ...terms } = FORMS[name](call, { me, tenant: card.tenant });
    const keep = (open) => draft.set({ ...draft.get(), open, [name]: controls.map((control) => control.value) });
    const opened = openForm(row, buttons.get(name), {
      ...terms,
      submit: (button) => send(answer(button)),
      onclose: () => !element.hidden && keep(null),
    });
    const controls = [...opened.element.querySelectorAll("input, textarea, select")];
    draft.get()?.[name]?.forEach((value, index) => (controls[index].value = value));
    opened.element.addEventListener("input", () => keep(name));
    return opened;
  }

  function button([name, label], index) {
    const selector = index === 0 && name !== "denial" && label !== "Run it again" ? "button.primary" : "button";
    return name === "approve"
      ? actingButton(selector, label, { onclick: () => attempt(element, () => send({ kind: "approved" })) })
      : h(selector, { onclick: () => open(name).focus() }, label);
  }

  /** A choice that no longer applies is disabled in place, so that no other slides under the pointer. */
  function update(latest) {
    const left = new Set(
      choicesFor(latest, me)
        .filter(Boolean)
        .map(([name]) => name),
    );
    for (const [name, each] of buttons) each.disabled = !left.has(name);
  }

  function finish() {
    element.hidden = true;
    draft.clear();
  }

  choicesFor(card, me)
    .filter(Boolean)
    .forEach((choice, index) => buttons.set(choice[0], row.appendChild(button(choice, index))));
  if (buttons.has(draft.get()?.open)) open(draft.get().open);
  return { element, update, finish };
}
