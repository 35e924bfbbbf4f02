// Building the page. Nothing here parses markup, so what a model or a tool wrote can only ever be text.

/** h("a.link", {href}, ...children). Children are nodes or text, and may be nested or missing. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false) element.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const REORDERING = /([\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069])/u;
const UNSEEN = /([^\P{C}\n]|[^\P{Z} ]|[\p{Mn}\p{Me}\p{Default_Ignorable_Code_Point}\u2800])/u;

function escaped(text, pattern) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text
    .split(pattern)
    .map((piece, index) =>
      index % 2 ? h("mark", { title: "A character that would not show" }, piece.split("").map(escape)) : piece,
    );
}

/** For reading: every script stays as it is, but no control can reorder the text. */
export const prose = (text) => h("div.prose", { dir: "auto" }, escaped(text, REORDERING));

/** For deciding on: every character can be seen. */
export const exact = (text) => h("code.exact", escaped(text, UNSEEN));

/** A value as JSON, so that "5" differs from 5. A line of a long string ends where it did. */
export const literal = (value) =>
  exact(JSON.stringify(value, null, 2).replace(/\\./g, (pair) => (pair === "\\n" ? "\\n\n" : pair)));

/** A list of [label, content] pairs, without those that have no content. */
export const facts = (pairs) =>
  h("dl.facts", pairs.map(([label, content]) => content && content.length !== 0 && [h("dt", label), h("dd", content)]));

export const argumentsOf = (args) =>
  Object.keys(args).length
    ? h("dl.arguments", Object.entries(args).map(([name, value]) => [h("dt", exact(name)), h("dd", literal(value))]))
    : h("span.muted", "No arguments");

const TONES = {
  good: ["completed", "passed", "approved", "success", "supported", "intact", "available"],
  wait: ["suspended", "unknown", "interrupted", "prompt-handoff", "approval", "outcome unknown", "unchecked"],
  bad: ["failed", "denied", "broken"],
  live: ["running", "open"],
};

export const badge = (word) => h(`span.badge.${Object.keys(TONES).find((t) => TONES[t].includes(word)) ?? "plain"}`, word);

export const chips = (names = []) => names.map((name) => h("span.chip", exact(name)));

export function time(stamp) {
  const moment = new Date(stamp);
  const today = moment.toDateString() === new Date().toDateString();
  const shown = moment.toLocaleString([], { dateStyle: today ? undefined : "medium", timeStyle: "short" });
  return h("time", { datetime: stamp, title: moment.toLocaleString() }, shown);
}

export const link = (page, id, ...label) =>
  h("a", { href: `#${page}/${encodeURIComponent(id)}` }, label.length ? label : exact(id));

/** On a phone each row is stacked, under its cells' labels. A `grid` scrolls instead. */
export function table(headings, rows, kind = "stacked") {
  const cell = (content, index) => h("td", { "data-label": headings[index] }, h("div", content));
  return h(
    "div.table",
    kind === "grid" ? { tabindex: 0 } : null,
    h(
      `table.${kind}`,
      h("thead", h("tr", headings.map((heading) => h("th", { scope: "col" }, heading)))),
      h("tbody", rows.map((row) => h("tr", row.map(cell)))),
    ),
  );
}

export const empty = (text) => h("p.empty", text);

/** Runs `action` unless one is under way in `area`, and shows there why it failed. Nothing typed is lost. */
export async function attempt(area, action) {
  if (area.ariaBusy === "true") return;
  area.ariaBusy = "true";
  area.querySelector(":scope > .error")?.remove();
  try {
    await action();
  } catch (error) {
    area.append(h("div.error", { role: "alert" }, prose(error.message)));
  } finally {
    area.ariaBusy = "false";
  }
}

export function form(selector, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(event.currentTarget, () => submit(event.submitter));
  };
  return h(selector, { onsubmit }, children);
}
