// Building the page. Nothing here parses markup, so what a model or a tool wrote can only ever be text.

import { queryOf } from "./api.js";

/** h("a.link", {href}, ...children). Children are nodes or text, and may be nested or missing. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

/** Gives a function that draws `data` into `element` if it has changed. The focused link keeps the focus. */
export function redrawn(element, draw) {
  let shown;
  return (data) => {
    if (shown === (shown = JSON.stringify(data))) return element;
    const focused = element.contains(document.activeElement) && document.activeElement.href;
    fill(element, draw(data));
    [...element.querySelectorAll("a")].find((anchor) => anchor.href === focused)?.focus({ preventScroll: true });
    return element;
  };
}

/** A list of [label, content] pairs, without those that have no content. */
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([label, content]) => content && content.length !== 0 && h("div", h("dt", label), h("dd", content))),
  );

export const joined = (items, separator) => items.filter(Boolean).map((item, index) => [index > 0 && separator, item]);

export const counted = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** A decimal that the server sent as text, with its thousands apart and every digit kept. */
export const amount = (digits) => String(digits).replace(/^\d+/, (whole) => BigInt(whole).toLocaleString("en"));

const TONES = {
  good: ["completed", "passed", "approved", "voted", "success", "supported", "intact", "available"],
  wait: [
    "waiting",
    "answered",
    "unknown",
    "interrupted",
    "needs a pasted reply",
    "approval",
    "external",
    "unchecked",
    "expired",
  ],
  bad: ["failed", "denied", "altered", "broken", "damaged", "crashed", "in doubt", "repeat"],
  live: ["running", "open"],
};
const WORDS = { suspended: "waiting", handoff: "needs a pasted reply", outcome_unknown: "in doubt" };

export function badge(status) {
  const word = WORDS[status] ?? status.replaceAll("_", " ");
  return h(`span.badge.${Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "plain"}`, word);
}

export function time(stamp) {
  const moment = new Date(stamp);
  const today = moment.toDateString() === new Date().toDateString();
  const shown = moment.toLocaleString([], { dateStyle: today ? undefined : "medium", timeStyle: "short" });
  return h("time", { datetime: stamp, title: moment.toLocaleString() }, shown);
}

/** The address of a page, such as "#sessions/ID" or "#receipts?tool=refund". */
export function address(page, id, query = {}) {
  const search = String(queryOf(query));
  return `#${page}${id ? `/${encodeURIComponent(id)}` : ""}${search && `?${search}`}`;
}

export const link = (page, id, ...label) => h("a", { href: address(page, id) }, label);

/** On a phone each row is stacked, under its cells' labels. A `grid` scrolls instead. */
export function table(headings, rows, kind = "stacked") {
  const cell = (content, index) => h("td", { "data-label": headings[index] }, h("div", content));
  return h(
    "div.table",
    { tabindex: kind === "grid" && 0 },
    h(
      `table.${kind}`,
      h(
        "thead",
        h(
          "tr",
          headings.map((heading) => h("th", { scope: "col" }, heading)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) => h("tr", row.map(cell))),
      ),
    ),
  );
}

export const empty = (text) => h("p.empty", text);
