// Showing what other people and models wrote, so that it can be read and cannot act or disguise itself.

import { post } from "./api.js";
import { fill, h, link } from "./dom.js";

const REORDERING = /([\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069])/u;

// Hindi, Thai and Arabic are written with combining marks, so up to three are left on a letter outside ASCII.
const STRAY_MARK = /[\p{Mn}\p{Me}](?<![^\P{L}\0-\x7f]\p{M}{1,3})/u;
const BLANK = /[^\P{C}\n\t]|[^\P{Z} ]|[\p{Default_Ignorable_Code_Point}\u2800]/u;
const UNSEEN = new RegExp(`(${BLANK.source}|${STRAY_MARK.source})`, "u");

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

/** As `prose`, within a line. */
export const phrase = (text) => h("bdi", escaped(text, REORDERING));

/** For deciding on: every character can be seen. */
export const exact = (text) => h("code.exact", escaped(text, UNSEEN));

/** A value as JSON, so that "5" differs from 5. A line of a long string ends where it did. */
export const literal = (value) =>
  exact(JSON.stringify(value, null, 2).replace(/\\./g, (pair) => (pair === "\\n" ? "\\n\n" : pair)));

export const chips = (names = []) => names.map((name) => h("span.chip", exact(name)));

export const argumentsOf = (args) =>
  Object.keys(args).length
    ? h(
        "dl.arguments",
        Object.entries(args).map(([name, value]) => [h("dt", exact(name)), h("dd", literal(value))]),
      )
    : h("span.muted", "No arguments");

export const problem = (message) => h("div.error", { role: "alert" }, prose(message));

export const sessionLink = (id, title) => link("sessions", id, title ? phrase(title) : exact(id));

const DIFF_LINES = { added: ["ins", "+"], removed: ["del", "−"], same: ["div", " "], gap: ["div.gap", "⋯"] };

/** One file's change, as the server worked it out. */
export function diff({ path, note, lines }) {
  const count = (wanted) => lines.filter(([kind]) => kind === wanted).length;
  function line([kind, text]) {
    const [selector, sign] = DIFF_LINES[kind];
    return h(selector, h("span.sign", sign), exact(text));
  }
  return h(
    "figure.diff",
    h(
      "figcaption",
      exact(path),
      h("span.muted", phrase(note)),
      h("span.aside", `+${count("added")} −${count("removed")}`),
    ),
    h("div.lines", lines.map(line)),
  );
}

// The server parses Markdown into a tree. Only these elements are ever made from it, so nothing loads or links.
const ELEMENTS = new Set("p blockquote ul ol li hr br pre code em strong s table thead tbody tr th td".split(" "));
const MAX_MARKDOWN = 50_000; // characters in one request, which is the server's limit
const MAX_TEXTS = 500;

function grown(node) {
  if (typeof node === "string") return escaped(node, REORDERING);
  const { tag, children = [], align, start, address } = node;
  const inside = children.map(grown);
  if (tag === "link") return [inside, address && [" (", exact(address), ")"]];
  if (tag === "image") return h("span.chip", "Image, not loaded: ", inside, " ", exact(address ?? ""));
  if (/^h\d$/.test(tag)) return h(`p.title.${tag}`, inside); // A model's heading must not pass for the page's.
  if (!ELEMENTS.has(tag)) return inside;
  const element = h(tag, { start, "data-align": align, tabindex: tag === "pre" && 0 }, inside);
  return tag === "table" ? h("div.table", { tabindex: 0 }, element) : element;
}

let unrendered = [];
let rendering = Promise.resolve();

async function renderAll() {
  while (unrendered.length) {
    let size = 0;
    const end = unrendered.findIndex(({ text }, index) => (size += text.length) > MAX_MARKDOWN || index === MAX_TEXTS);
    const batch = unrendered.splice(0, end < 0 ? Infinity : end);
    try {
      const { documents } = await post("markdown", { texts: batch.map(({ text }) => text) });
      batch.forEach(({ element }, index) => fill(element, documents[index].map(grown)).classList.add("markdown"));
    } catch {
      unrendered = []; // The text stays as it was written, which is complete.
    }
  }
}

/** A model's text. It shows as written until the server has parsed it, which `markdownRendered` waits for. */
export function markdown(text) {
  const element = prose(text);
  if (text.length <= MAX_MARKDOWN && unrendered.push({ element, text }) === 1) rendering = rendering.then(renderAll);
  return element;
}

export const markdownRendered = () => rendering;
