// One session: how it stands, what it has cost, its timeline, and the calls that it waits on.

import { follow, get, poll, post } from "./api.js";
import { callList } from "./calls.js";
import { actingButton, attempt, confirmed } from "./controls.js";
import { address, badge, counted, facts, fill, h, joined, link, redrawn } from "./dom.js";
import { TROUBLES } from "./inbox.js";
import { promptBox } from "./prompt.js";
import { ERASURE, standingOf } from "./sessions.js";
import { exact, markdownRendered, phrase, problem, prose, sessionLink } from "./text.js";
import { timeline } from "./timeline.js";

function costOf({ usage: { cost, requests }, unpriced_requests }) {
  if (cost === null && requests > 0) return "No price known";
  const leftOut =
    unpriced_requests > 0 && h("div.muted.small", `and ${counted(unpriced_requests, "request")} with no known price`);
  return [`$${Number(cost).toFixed(4)}`, leftOut];
}

function summaryOf({ session, total }, query) {
  const { session_id: id, owner, caller } = session;
  const { requests, input_tokens, output_tokens } = total.usage;
  const delegation = (each) => link("sessions", each.session_id, exact(each.agent ?? "agent"));
  const hasDelegations = total.delegations.length > 0;
  const otherView = h(
    "a",
    { href: address("sessions", id, { raw: query.raw ? null : "1" }) },
    query.raw ? "Formatted" : "As written",
  );
  return facts([
    ["Session", exact(id)],
    ["Owner", owner && [phrase(owner.id), owner.tenant && [" of ", phrase(owner.tenant)]]],
    ["Agent", session.agent && [exact(session.agent), session.runtime && [" on ", exact(session.runtime)]]],
    ["Delegated by", caller && sessionLink(caller)],
    ["Delegations", joined(total.delegations.map(delegation), ", ")],
    ...(session.standalone
      ? []
      : [
          [
            "Usage",
            [
              counted(requests, "request"),
              h("div.muted.small", `${input_tokens.toLocaleString()} tokens in, ${output_tokens.toLocaleString()} out`),
            ],
          ],
          [hasDelegations ? "Cost, with delegations" : "Cost", costOf(total)],
        ]),
    ["See", joined([link("receipts", id, "Receipts"), !session.standalone && otherView], " · ")],
  ]);
}

function troubleOf({ session, standing }) {
  const doubt = ({ tool_name, targets = [], reason }) =>
    h(
      "div.warning",
      h("strong", exact([tool_name, ...targets].join(" ")), " may or may not have taken effect"),
      reason && prose(reason),
    );
  const stopped = ["crashed", "answered"].includes(standing) && !session.caller;
  return [
    !session.pending.length && session.doubts.map(doubt),
    stopped &&
      h(
        "div.warning",
        h("strong", TROUBLES[standing][1]),
        !session.standalone && h("p", "Resuming carries on from its last step, and repeats no call unasked."),
      ),
    session.error && problem(session.error),
    session.erased &&
      h("p.empty", "This session was erased. Its receipts still say who approved which effect, and when."),
  ];
}

/** New content keeps the end in view only for someone who was already there. */
function keepEndInView(element, signal) {
  let height = null;
  const growth = new ResizeObserver(() => {
    const total = document.documentElement.scrollHeight;
    if (height !== null && scrollY + innerHeight >= height - 80) scrollTo(0, total);
    if (element.isConnected) height = total;
  });
  growth.observe(element);
  signal.addEventListener("abort", () => growth.disconnect());
}

export async function sessionPage(context) {
  const { me, signal, id, query } = context;
  const ids = { session_id: id };
  let session = await get("session", ids, signal);
  let [row, usage, lastRead, cardsTurn] = [null, null, null, session.turn_id];

  const [title, status, summary, trouble, connection] = [
    h("h1"),
    h("span"),
    h("div.summary"),
    h("div.stack"),
    h("div"),
  ];
  const [story, calls, box] = [timeline({ raw: query.raw }), callList(context, { inSession: true }), promptBox(me, id)];
  const control = (selector, label, path) =>
    actingButton(selector, label, { onclick: () => attempt(bar, () => post(path, ids)) });
  // Each has a place of its own, so that Cancel never appears where Resume was.
  const [resume, cancel] = [control("button.primary", "Resume", "resume"), control("button", "Cancel turn", "cancel")];
  const bar = h("div.heading.sticky", title, status, h("div.controls", resume, cancel), connection);
  const erase = confirmed("Erase this session…", () => ({
    fields: h("p", ERASURE),
    buttons: actingButton("button.danger", "Erase"),
    async submit() {
      const [refusal] = Object.values((await post("erase", ids)).skipped);
      if (refusal) throw new Error(refusal);
    },
  }));
  const showSummary = redrawn(summary, (data) => summaryOf(data, query));
  const showTrouble = redrawn(trouble, troubleOf);

  function show() {
    const standing = session.erased ? "erased" : session.status === "open" && row ? standingOf(row) : session.status;
    const mayRun = me.scopes.includes("run") && !(session.caller || session.standalone || session.erased);
    fill(title, session.title ? phrase(session.title) : exact(id));
    fill(status, badge(standing));
    const wasShutDown = standing === "cancelled" && session.reason;
    resume.hidden = !(mayRun && (wasShutDown || ["crashed", "answered", "open", "failed"].includes(standing)));
    cancel.hidden = !(mayRun && ["running", "open", "suspended"].includes(session.status));
    box.hidden = !mayRun || session.status === "suspended"; // which would refuse a prompt
    erase.hidden = !me.scopes.includes("erase") || session.erased || Boolean(session.caller);
    showTrouble({ session, standing });
  }

  /** Reads what the stream does not carry. No event tells of a crash, so an open turn is asked about. */
  async function read() {
    const isOpen = session.status === "open";
    if (isOpen) await get("session", ids, signal); // The server then asks about a call that a crash left running.
    const current = session;
    const { pending, caller, turn_id } = current;
    const isAtRest = current === lastRead && !isOpen && current.status !== "running";
    const [total, listed, ...cards] = await Promise.all([
      isAtRest ? usage : get("usage", ids, signal),
      isOpen && get("sessions", ids, signal).catch(() => null), // A store with no lists refuses this.
      ...pending.map((call) => get("call", { session_id: caller ?? id, question_id: call.id }, signal)),
    ]);
    [row, usage, lastRead] = [listed ? listed.sessions[0] : null, total, current];
    show();
    showSummary({ session, total });
    story.linkDelegations(total.delegations.filter((each) => each.parent_id === id));
    await calls.update(cards);
    if (session.erased || cardsTurn !== (cardsTurn = turn_id)) await calls.clearSettled();
  }

  // One read at a time, and at most one more waiting behind it.
  let [reading, next] = [Promise.resolve(), null];
  const refresh = () => (next ??= reading = reading.catch(() => {}).then(() => ((next = null), read())));

  await new Promise((caughtUp) => {
    function onEvent(kind, data) {
      story.take(kind, data);
      if (kind !== "session") return;
      if (data.status !== "open") row = null;
      session = data;
      show();
      refresh().then(caughtUp, caughtUp);
    }
    function onTrouble(message) {
      if (message) caughtUp();
      if (message || connection.firstChild) fill(connection, message && problem(message));
    }
    follow(id, signal, onEvent, onTrouble);
  });
  await markdownRendered();
  show();
  poll(signal, 3, refresh);

  const body = h("div.session", { "data-starts-at-end": true }, story.element, calls.element, trouble, box, erase);
  keepEndInView(body, signal);
  return [bar, summary, body];
}
