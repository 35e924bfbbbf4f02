// The inbox: everything that needs a person. Calls that wait are cards, and stopped sessions are beside them.

import { get, poll } from "./api.js";
import { callList } from "./calls.js";
import { address, counted, empty, h, joined, redrawn, time } from "./dom.js";
import { filterBar, isFiltered, pager, whereOf } from "./lists.js";
import { phrase, prose, sessionLink } from "./text.js";

const CARDS = 20;
const SESSIONS = 5;
const KINDS = [
  ["in_doubt", "In doubt"],
  ["approval", "Approval"],
  ["external", "External result"],
  ["handoff", "Needs a pasted reply"],
];

/** Each reason why a session needs a person, other than a waiting call: its name, and what it means. */
export const TROUBLES = {
  in_doubt: ["In doubt", "A call may have taken effect."],
  crashed: ["Crashed", "Its process ended before the turn did."],
  answered: ["Not resumed", "Its calls are answered, but nothing is running the turn."],
  failed: ["Failed", "The turn failed."],
};

function troubleGroup({ attention, sessions, more }, filters) {
  const [name, meaning] = TROUBLES[attention];
  const row = ({ session_id, title, owner, reason, damage, updated_at }) =>
    h(
      "li",
      h("div.title", sessionLink(session_id, title)),
      h("div.muted", prose(damage || (attention !== "in_doubt" && reason) || meaning)),
      h("div.muted", joined([owner && phrase(owner), time(updated_at)], " · ")),
    );
  return h(
    "section",
    { "aria-label": name },
    h("h2", name),
    h("ul", sessions.map(row)),
    more && h("a", { href: address("sessions", null, { ...filters, attention }) }, "See all"),
  );
}

function stoppedSessions({ query: { cursor, status, ...filters }, signal }) {
  const [summary, body] = [h("summary"), h("div")];
  const element = h("details.stopped", { open: matchMedia("(min-width: 64rem)").matches }, summary, body);
  const tally = ({ attention, sessions, more }) =>
    `${sessions.length}${more ? "+" : ""} ${TROUBLES[attention][0].toLowerCase()}`.replaceAll(" ", "\u00a0");
  const showGroups = redrawn(body, (groups) => groups.map((group) => troubleGroup(group, filters)));

  async function read(attention) {
    const found = await get("attention", { ...whereOf(filters), attention, limit: SESSIONS }, signal);
    return { attention, more: found.more, sessions: found.sessions.filter((row) => row.attention.includes(attention)) };
  }
  async function refresh() {
    try {
      const groups = (await Promise.all(Object.keys(TROUBLES).map(read))).filter(({ sessions }) => sessions.length);
      summary.textContent = groups.length
        ? `Sessions: ${groups.map(tally).join(", ")}`
        : "No session has crashed or failed.";
      element.classList.toggle("calm", !groups.length);
      showGroups(groups);
    } catch (error) {
      if (error.status !== 422) throw error;
      element.hidden = true; // The store is the application's own, and has no lists.
    }
  }
  return { element, refresh };
}

export async function inboxPage(context) {
  const { query, signal } = context;
  const [calls, stopped] = [callList(context), stoppedSessions(context)];
  const [count, end] = [h("span.muted"), h("div")];
  const nothing = isFiltered(query) ? "No waiting call matches." : "Nothing is waiting for an answer.";
  const showEnd = redrawn(end, ({ isEmpty, cursor }) => [isEmpty && empty(nothing), pager(context, cursor)]);

  async function refresh() {
    const found = await get("calls", { ...whereOf(query), limit: CARDS }, signal);
    await calls.update(found.calls);
    count.textContent = found.total ? `${counted(found.total, "call")} waiting` : "";
    showEnd({ isEmpty: !found.calls.length, cursor: found.cursor });
  }
  await refresh(); // This is what notices a crash, so it comes first.
  await stopped.refresh();
  poll(signal, 2, refresh);
  poll(signal, 5, stopped.refresh);

  async function clear() {
    await calls.clearSettled();
    calls.element.focus({ preventScroll: true });
  }
  calls.element.dataset.start = "";
  return h(
    "div.inbox",
    h("div.heading", h("h1", "Inbox"), count, h("button.quiet.clear", { onclick: clear }, "Clear answered")),
    filterBar(context, "Search calls", { status: ["Kind of call", KINDS] }),
    h("div.columns", stopped.element, h("div", calls.element, end)),
  );
}
