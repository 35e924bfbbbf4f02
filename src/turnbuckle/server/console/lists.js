// Filters and pages. Both live in the address, so Back, a reload and a pasted link show the same list.

import { field, select } from "./controls.js";
import { address, h } from "./dom.js";

const EXACT_FILTERS = { agent: "Agent", tool: "Tool", target: "Target", person: "Person", tenant: "Tenant" };

function localMidnight(day, daysLater = 0) {
  const moment = new Date(`${day}T00:00`);
  moment.setDate(moment.getDate() + daysLater);
  return moment.toJSON();
}

/** The address's query as the API takes it. `from` and `to` are whole days, in the reader's time zone. */
export const whereOf = ({ from, to, ...others }) => ({
  ...others,
  since: from && localMidnight(from),
  until: to && localMidnight(to, 1),
});

export const isFiltered = ({ cursor, ...filters }) => Object.keys(filters).length > 0;

/** `choices` maps the name of each filter that has fixed values to its label and its [value, label] pairs. */
export function filterBar({ page, query, me }, placeholder, choices) {
  const input = (name, type) => h("input", { name, type, value: query[name], autocomplete: "off" });
  const others = [
    ...Object.entries(choices).map(([name, [label, options]]) =>
      field(label, select({ name }, [["", "Any"], ...options], query[name])),
    ),
    ...Object.entries(EXACT_FILTERS)
      .filter(([name]) => name !== "tenant" || me.sees === "all")
      .map(([name, label]) => field(label, input(name))),
    field("From", input("from", "date")),
    field("To", input("to", "date")),
  ];
  const inUse = Object.keys(query).some((name) => name !== "text" && name !== "cursor");
  const more = h("div.more", { hidden: !inUse }, others);
  function toggle({ target }) {
    more.hidden = !more.hidden;
    target.ariaExpanded = String(!more.hidden);
  }
  function onsubmit(event) {
    event.preventDefault();
    const values = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = address(page, null, Object.fromEntries(values));
  }
  return h(
    "form.filters",
    { role: "search", onsubmit },
    h("input", { name: "text", type: "search", value: query.text, placeholder, "aria-label": "Search" }),
    h("button", { name: "search" }, "Search"),
    h("button.quiet", { type: "button", "aria-expanded": String(inUse), onclick: toggle }, "Filters"),
    isFiltered(query) && h("a", { href: address(page) }, "Clear"),
    more,
  );
}

/** Links to the first page and the next. `name` is the cursor's in the address. */
export function pager({ page, query }, cursor, name = "cursor") {
  const to = (value, label) => h("a", { href: address(page, null, { ...query, [name]: value }) }, label);
  return h("div.pager", query[name] && to(null, "First page"), cursor && to(cursor, "Next page"));
}
