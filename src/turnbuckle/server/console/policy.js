// The policy page: each agent's rules, what is left of each budget, and the grants that approvers have stored.

import { get, post } from "./api.js";
import { reviewers } from "./card.js";
import { actingButton, confirmed } from "./controls.js";
import { address, amount, counted, empty, fill, h, joined, table, time } from "./dom.js";
import { pager } from "./lists.js";
import { chips, exact, phrase, prose, sessionLink } from "./text.js";

const TESTS = {
  min: "is at least",
  max: "is at most",
  in: "is one of",
  not_in: "is not one of",
  matches: "matches",
  not_matches: "does not match",
};

const line = (...content) => h("div", content);

function conditionsOf({ when = {}, targets, exclude, session_id }) {
  const test =
    (name) =>
    ([kind, value]) =>
      kind === "from_user"
        ? line(exact(name), value ? " stands in the user’s own words" : " does not stand in the user’s own words")
        : line(
            exact(name),
            ` ${TESTS[kind] ?? kind} `,
            joined(
              [value].flat().map((each) => exact(JSON.stringify(each))),
              ", ",
            ),
          );
  const lines = [
    targets && line("on ", chips(targets)),
    exclude && line("except ", chips(exclude)),
    session_id && line("in ", sessionLink(session_id)),
    ...Object.entries(when).flatMap(([name, tests]) => Object.entries(tests).map(test(name))),
  ].filter(Boolean);
  return lines.length ? lines : h("span.muted", "Always");
}

const budgetTerms = ({ limit, sum, per = "store", period, over }) => [
  ["At most ", sum ? [amount(limit.rawJSON ?? limit), " in ", exact(sum)] : counted(Number(limit), "call")],
  [per !== "store" && ` per ${per}`, period ? ` each ${period}.` : " in all."],
  over === "ask" ? " Past that, a call asks." : " Past that, a call is denied.",
];

const grantTerms = ({ id, max_uses, expires_at, after_untrusted, reason }) => [
  line("Runs without asking", after_untrusted && ", even after untrusted text", "."),
  max_uses && line(`At most ${counted(max_uses, "time")}.`),
  expires_at && line("Until ", time(expires_at), "."),
  reason && h("div.muted", prose(reason)),
  h("div.muted.small", exact(id)),
];

/** In the order in which the gate applies them. */
function rulesOf({ agent, policy }) {
  const { deny = [], budgets = [], grants = [], reviews = [] } = policy;
  const row = (kind, terms) => (rule) => [kind, exact(rule.effect), conditionsOf(rule), terms(rule)];
  const rows = [
    ...deny
      .map((each) => (typeof each === "string" ? { effect: each } : each))
      .map(row("Denial", ({ reason }) => ["Never runs.", reason && h("div.muted", prose(reason))])),
    ...budgets.map(row("Budget", budgetTerms)),
    ...grants.map(row("Grant", grantTerms)),
    ...reviews.map(row("Review", (review) => phrase(`If it asks, it needs ${reviewers(review)}.`))),
  ];
  return h(
    "section",
    h("h2.section", "Rules of ", exact(agent)),
    policy.mode === "observe" &&
      h(
        "div.warning",
        h("strong", "These rules are only observed"),
        h("p", "Every call runs, and its receipt says what they would have done."),
      ),
    h(
      "p.muted",
      policy.strict
        ? "A call that needs a grant and has none is denied."
        : "A call that no rule covers is left to its runtime’s matrix.",
      policy.untrusted === "ask" && " Once a session has read untrusted text, grants no longer cover its calls.",
      policy.approval_ttl &&
        ` A call can be approved for ${counted(Number(policy.approval_ttl.rawJSON ?? policy.approval_ttl), "second")} after it asks.`,
    ),
    rows.length ? table(["Rule", "Effect", "When", "Then"], rows) : empty("This agent’s policy has no rules."),
  );
}

const budgetCells = ({ effect, sum, per, tenant, scope, period, limit, spent, left }) => [
  [exact(effect), h("div.muted.small", sum ? ["Sum of ", exact(sum)] : "Number of calls")],
  tenant || scope
    ? joined([scope, tenant].filter(Boolean).map(phrase), " of ")
    : per === "store"
      ? "Everyone"
      : `Each ${per}`,
  period || "For ever",
  [
    `${amount(spent)} of ${amount(limit)}`,
    h("meter", { value: spent, max: limit, high: limit * 0.8, optimum: 0, "aria-label": "Spent" }),
  ],
  amount(left),
];

function grantCells(me, grant) {
  const cell = h("div", { tabindex: -1 });
  const terms = () => ({
    fields: h("p.small", "These calls will ask again."),
    buttons: actingButton("button.danger", "Revoke"),
    async submit() {
      await post("grants/revoke", { id: grant.id });
      fill(cell, h("span", { role: "status" }, "Revoked.")).focus();
    },
  });
  return [
    [
      exact(grant.tool_name),
      line(grant.targets?.length ? chips(grant.targets) : h("span.muted.small", "The same arguments only")),
    ],
    grant.session_id
      ? sessionLink(grant.session_id)
      : ["Every session", grant.tenant && [" of ", phrase(grant.tenant)]],
    [phrase(grant.by ?? "Someone unnamed"), h("div.muted.small", time(grant.created_at))],
    time(grant.expires_at),
    me.scopes.includes("approve") && fill(cell, confirmed("Revoke…", terms)),
  ];
}

export async function policyPage(context) {
  const { me, query, signal } = context;
  /** A store that is the application's own may keep neither budgets nor grants, and the server then says so. */
  async function listed(name, heading, headings, cells, nothing) {
    const found = await get(name, { text: query.text, cursor: query[name], limit: 25 }, signal).catch((error) => {
      if (error.status !== 422) throw error;
      return { [name]: [], refusal: error.message };
    });
    const rows = found[name].map(cells);
    const content = rows.length
      ? table(headings, rows)
      : empty(found.refusal ?? (query.text ? "Nothing matches." : nothing));
    return h(`section.${name}`, h("h2.section", heading), content, pager(context, found.cursor, name));
  }
  const [{ policies }, ...lists] = await Promise.all([
    get("policy", {}, signal),
    listed("budgets", "Budgets", ["Budget", "For", "Period", "Spent", "Left"], budgetCells, "No policy has a budget."),
    listed(
      "grants",
      "Stored grants",
      ["Allows", "Where", "By", "Until", ""],
      (grant) => grantCells(me, grant),
      "Nobody has chosen “Always allow”.",
    ),
  ]);
  function onsubmit(event) {
    event.preventDefault();
    location.hash = address("policy", null, { text: event.target.text.value.trim() });
  }
  return [
    h("h1", "Policy"),
    h("p.lead", "Rules are changed where the agent is defined. A stored grant can be revoked here."),
    h(
      "form.filters",
      { role: "search", onsubmit },
      h("input", {
        name: "text",
        type: "search",
        value: query.text,
        placeholder: "Search budgets and grants",
        "aria-label": "Search",
      }),
      h("button", { name: "search" }, "Search"),
    ),
    !query.text && policies.map(rulesOf),
    lists,
  ];
}
