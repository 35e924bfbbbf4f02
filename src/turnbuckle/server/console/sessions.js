// The list of sessions.

import { get, poll, post } from "./api.js";
import { actingButton, confirmed, field } from "./controls.js";
import { address, badge, counted, empty, fill, h, joined, redrawn, table, time } from "./dom.js";
import { TROUBLES } from "./inbox.js";
import { filterBar, isFiltered, pager, whereOf } from "./lists.js";
import { promptBox } from "./prompt.js";
import { exact, phrase, prose, sessionLink } from "./text.js";

const CHOICES = {
  status: [
    "Status",
    [
      ["suspended", "Waiting"],
      ["open", "Running or open"],
      ["completed", "Completed"],
      ["failed", "Failed"],
      ["cancelled", "Cancelled"],
    ],
  ],
  attention: ["Needs attention", Object.entries(TROUBLES).map(([value, [label]]) => [value, label])],
};

export const ERASURE =
  "Messages, arguments, targets and notes go for good. Who approved which effect, and when, stays.";

/** The one word for how a session stands. "open" alone would not tell a running turn from a crashed one. */
export function standingOf({ status, running, attention = [], erased_at, damage }) {
  if (damage) return "damaged";
  if (erased_at) return "erased";
  if (running) return "running";
  return status === "open" ? (attention.find((reason) => reason !== "in_doubt") ?? status) : status;
}

function cellsOf(row) {
  const why = row.damage || row.reason;
  return [
    [h("div.title", sessionLink(row.session_id, row.title)), row.title && h("div.muted.small", exact(row.session_id))],
    joined([row.owner && phrase(row.owner), row.tenant && phrase(row.tenant)], " of "),
    row.agent && exact(row.agent),
    [
      badge(standingOf(row)),
      row.attention.includes("in_doubt") && [" ", badge("in_doubt")],
      why && h("div.muted.small", prose(why)),
    ],
    time(row.updated_at),
  ];
}

function erasure(me) {
  const result = h("div", { role: "status" });
  function terms() {
    const [owner, tenant, before] = [h("input"), h("input"), h("input", { type: "date" })];
    async function submit() {
      if (!owner.value.trim() && !before.value) throw new Error("Name an owner, a date, or both.");
      const body = {
        owner: owner.value.trim() || null,
        tenant: tenant.value.trim() || null,
        before: before.value ? new Date(`${before.value}T00:00`) : null,
      };
      const { count, skipped } = await post("erase", body, { patience: null });
      const left = Object.entries(skipped).map(([id, why]) => h("li", sessionLink(id), prose(why)));
      fill(
        result,
        h("p", `Erased ${counted(count, "session")}.`, left.length > 0 && " These were left:"),
        h("ul", left),
      );
    }
    return {
      fields: [
        h("p", `This erases every session that matches all that you fill in. ${ERASURE}`),
        h(
          "div.pair",
          field("Owner", owner),
          me.sees === "all" && field("Owner’s tenant", tenant),
          field("Unchanged since before", before),
        ),
      ],
      buttons: actingButton("button.danger", "Erase"),
      submit,
    };
  }
  return h("div.erasure", confirmed("Erase by owner or age…", terms), result);
}

export async function sessionsPage(context) {
  const { me, query, signal } = context;
  const list = h("div.sessions");
  const show = redrawn(list, ({ sessions, cursor }) => [
    sessions.length
      ? table(["Session", "Owner", "Agent", "Status", "Updated"], sessions.map(cellsOf))
      : empty(isFiltered(query) ? "No session matches." : "No sessions yet."),
    pager(context, cursor),
  ]);
  const refresh = async () => show(await get("sessions", { ...whereOf(query), limit: 25 }, signal));
  await refresh();
  poll(signal, 3, refresh);

  const open = (session) => (location.hash = address("sessions", session.session_id));
  return [
    h("h1", "Sessions"),
    me.scopes.includes("run") && promptBox(me, null, open),
    filterBar(context, "Search sessions", CHOICES),
    list,
    me.scopes.includes("erase") && erasure(me),
  ];
}
