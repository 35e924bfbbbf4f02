// What each runtime can do, and how it treats each effect.

import { get } from "./api.js";
import { badge, h, table } from "./dom.js";
import { exact, prose } from "./text.js";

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
    h(
      "p.lead",
      "Before an agent's policy. Free needs no grant; ask needs a grant or an approval; grant needs a grant.",
    ),
    across("Effect", [...effects, "any other"], stance),
  ];
}
