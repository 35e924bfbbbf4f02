// Receipts: searching and exporting them, verifying the whole store, and one session's chains.

import { download, get, parse, stream } from "./api.js";
import { attempt } from "./controls.js";
import { badge, counted, empty, facts, fill, h, joined, link, table, time } from "./dom.js";
import { filterBar, isFiltered, pager, whereOf } from "./lists.js";
import { argumentsOf, chips, exact, phrase, problem, prose, sessionLink } from "./text.js";

const STATUSES = [
  ["passed", "Passed"],
  ["failed", "Failed"],
  ["denied", "Denied"],
  ["unknown", "Unknown"],
  ["in_doubt", "In doubt"],
];
const HEADINGS = ["Call", "Status", "Effects and targets", "Decision", "Time"];

function reportOf({ status, by, reported_at, late }) {
  const how = late ? ["The tool later ", status] : [`Reported as ${status} by `, phrase(by ?? "someone unnamed")];
  return h("div.small", how, ", ", time(reported_at));
}

function cellsOf(receipt, report) {
  const { tool_name, args = {}, erased, effects = [], targets = [], answered_by = [], labels = [] } = receipt;
  const more = facts([
    ["Number in its chain", String(receipt.sequence)],
    ["Tenant", receipt.tenant && phrase(receipt.tenant)],
    ["Agent", joined([receipt.agent && exact(receipt.agent), exact(receipt.runtime)], " on ")],
    ["Untrusted text read", joined(labels.map(phrase), ", ")],
    ["Hash", exact(receipt.hash ?? "")],
  ]);
  return [
    h("details", h("summary", exact(tool_name)), !erased && argumentsOf(args), more),
    [
      joined([badge(receipt.status), receipt.in_doubt && !report && badge("in_doubt"), erased && badge("erased")], " "),
      report && reportOf(report),
    ],
    chips([...effects, ...targets]),
    [
      receipt.allowed_by && exact(receipt.allowed_by),
      receipt.observed && h("div", `Only observed. The rules said: ${receipt.observed}.`),
      receipt.reason && prose(receipt.reason),
      receipt.requested_by && h("div.muted.small", "Asked by ", phrase(receipt.requested_by)),
      answered_by.length > 0 && h("div.muted.small", "Answered by ", joined(answered_by.map(phrase), ", ")),
    ],
    time(receipt.created_at),
  ];
}

function verdictOf({ ok, problem, erased }) {
  if (ok) return erased.length ? "erased" : "intact";
  return { "needs-key": "unchecked", altered: "altered" }[problem] ?? "broken";
}

function verifier({ query, signal }) {
  const [progress, words, failures] = [
    h("progress", { hidden: true, "aria-label": "Receipts checked" }),
    h("div", { role: "status" }),
    h("ul"),
  ];
  const failure = (chain) =>
    h(
      "li",
      badge(verdictOf(chain)),
      " ",
      chain.session_id && link("receipts", chain.session_id, exact(chain.session_id)),
      prose(chain.message),
    );

  async function verify() {
    let last = {};
    function onLine(line) {
      last = parse(line);
      Object.assign(progress, { max: last.total || 1, value: last.checked });
      fill(words, `Checked ${last.checked.toLocaleString()} of ${counted(last.total, "receipt")}.`);
    }
    fill(words);
    fill(failures);
    progress.hidden = false;
    try {
      await stream("receipts/verify", { body: { tenant: query.tenant }, signal }, "\n", onLine);
    } finally {
      progress.hidden = true;
    }
    const { result, error, checked, chains, erased, failed } = last;
    if (!result) throw new Error(`The check did not finish. ${error ?? ""}`);
    const intact = `${counted(checked, "receipt")} in ${counted(chains, "chain")} verified.${erased ? ` Erased since: ${counted(erased, "session")}.` : ""}`;
    const broken = failed
      ? `${failed.toLocaleString()} of ${counted(chains, "chain")} failed the check.`
      : phrase(result.message);
    fill(words, badge(result.ok ? "intact" : "broken"), " ", result.ok ? intact : broken);
    fill(failures, last.failures.map(failure));
  }

  const element = h("div.verification", progress, words, failures);
  const label = query.tenant ? "Verify this tenant" : "Verify all";
  return { element, button: h("button", { onclick: () => attempt(element, verify) }, label) };
}

export async function receiptsPage(context) {
  const { me, query, signal } = context;
  const { receipts, cursor } = await get("receipts/search", { ...whereOf(query), limit: 25 }, signal);
  const verifying = me.sees === "own" ? null : verifier(context);
  function exporter(format, label) {
    const save = () => download("receipts/export", { ...whereOf(query), cursor: null, format }, `receipts.${format}`);
    return h("button", { onclick: () => attempt(heading, save) }, label);
  }
  const heading = h(
    "div.heading",
    h("h1", "Receipts"),
    h("div.actions", verifying?.button, exporter("csv", "Export CSV"), exporter("jsonl", "Export JSON Lines")),
  );
  const cells = ({ session_id, receipt, report, damage }) => [
    ...(receipt ? cellsOf(receipt, report) : [null, badge("damaged"), null, prose(damage), null]),
    link("receipts", session_id, exact(session_id)),
  ];
  return [
    heading,
    h("p.lead", "Each attempt at a call leaves a receipt. An export holds all that match the filters."),
    verifying?.element,
    filterBar(context, "Search receipts", { status: ["Status", STATUSES] }),
    receipts.length
      ? h("div.receipts", table([...HEADINGS, "Chain"], receipts.map(cells)))
      : empty(isFiltered(query) ? "No receipt matches." : "No receipts yet."),
    pager(context, cursor),
  ];
}

function chainOf({ session_id, verification, receipts, reports }) {
  const sealed = receipts[0]?.keyed ? "Sealed with a key" : "Not sealed with a key";
  const cells = (receipt) =>
    cellsOf(
      receipt,
      reports.find(({ sequence }) => sequence === receipt.sequence),
    );
  return h(
    "section.chain.receipts",
    h(
      "div.heading",
      h("h2", sessionLink(session_id)),
      badge(verdictOf(verification)),
      verification.ok && h("span.aside", sealed),
    ),
    !verification.ok && problem(verification.message),
    receipts.length > 0 && table(HEADINGS, receipts.map(cells)),
  );
}

export async function chainsPage({ id, signal }) {
  const { chains } = await get("receipts", { session_id: id }, signal);
  return [
    h("h1", "Receipts of one session"),
    h("p.lead", "Each is chained by hash to the one before it. A delegation has a chain of its own."),
    chains.length ? chains.map(chainOf) : empty("This session has no receipts."),
  ];
}
