// The pages that only show: receipts and runtimes.

import { get } from "./api.js";
import { argumentsOf, badge, chips, empty, exact, facts, h, link, prose, table, time } from "./dom.js";

export async function receiptsPage({ signal, id }) {
  const { chains, more } = await get("receipts", id ? { session_id: id } : {}, signal);
  return [
    h("h1", "Receipts"),
    h("p.lead", "Each attempt at a call leaves one, chained by hash to the one before it in its session."),
    chains.length ? chains.map(chain) : empty("No receipts yet."),
    more && h("p.muted", "These are of the latest sessions. Open an older session to see its own."),
  ];
}

function chain({ session_id, verification, receipts }) {
  const state = verification.ok ? "intact" : verification.problem === "needs-key" ? "unchecked" : "broken";
  const rows = receipts.map((receipt) => [
    receipt.sequence,
    h(
      "details",
      h("summary", exact(receipt.tool_name)),
      argumentsOf(receipt.args ?? {}),
      facts([["Runtime", exact(receipt.runtime)], ["Hash", exact(receipt.hash ?? "")]]),
    ),
    badge(receipt.status),
    chips([...(receipt.effects ?? []), ...(receipt.targets ?? [])]),
    [receipt.allowed_by && exact(receipt.allowed_by), receipt.reason && prose(receipt.reason)],
    time(receipt.created_at),
  ]);
  const sealed = receipts[0].keyed ? "Sealed with a key" : "Not sealed with a key";
  return h(
    "section.chain",
    h("div.heading", h("h2", link("sessions", session_id)), badge(state), verification.ok && h("span.aside", sealed)),
    !verification.ok && h("div.error", prose(verification.message)),
    table(["No.", "Tool", "Status", "Effects and targets", "Decision", "Time"], rows),
  );
}

export async function runtimesPage({ signal }) {
  const { runtimes } = await get("runtimes", {}, signal);
  const across = (heading, names, cell) =>
    table(
      [heading, ...runtimes.map(({ id }) => id)],
      names.map((name) => [exact(name), ...runtimes.map((runtime) => cell(runtime, name))]),
      "grid",
    );
  const features = new Set(runtimes.flatMap((runtime) => runtime.features));
  const effects = new Set(runtimes.flatMap((runtime) => Object.keys(runtime.effects)));
  function stance(runtime, name) {
    const standing = runtime.effects[name] ?? runtime.other_effects;
    return standing === "-" ? h("span.no", "never") : h(standing === "free" ? "span.yes" : "span", standing);
  }
  return [
    h("h1", "Runtimes"),
    h("p.lead", "An agent that needs a feature which its runtime lacks is refused before the turn starts."),
    table(
      ["Runtime", "Mode", "Trust", "On this server"],
      runtimes.map(({ id, matrix, problem }) => [
        exact(id),
        matrix.runner.mode,
        matrix.trust.level,
        problem ? h("div.muted", prose(problem)) : badge("available"),
      ]),
    ),
    h("h2.section", "Features"),
    across("Feature", [...features], (runtime, name) =>
      runtime.features.includes(name) ? h("span.yes", "yes") : h("span.no", "no"),
    ),
    h("h2.section", "Effects"),
    h("p.lead", "Before an agent's policy. Free needs no grant; ask needs a grant or an approval; grant needs a grant."),
    across("Effect", [...effects, "any other"], stance),
  ];
}
