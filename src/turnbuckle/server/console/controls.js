// Buttons and forms that change something.
//
// A press must never reach a control that the person did not aim at. So the console never moves the focus
// to a button that acts; such a button ignores the pointer for a moment after it appears or moves; the
// second click of a double click and the repeats of a held key do nothing; and a form that has just opened
// cannot be sent by a second Enter.

import { h } from "./dom.js";
import { problem } from "./text.js";

const SETTLE_MILLISECONDS = 500;

const places = new WeakMap();

function noticeMoves() {
  for (const button of document.querySelectorAll("button[data-acts]")) {
    const { x, y, width } = button.getBoundingClientRect();
    const top = button.closest(".sticky") ? button.offsetTop : y + scrollY;
    const place = width ? [x, top].map(Math.round).join() : "hidden";
    if (places.get(button)?.place === place) continue;
    clearTimeout(places.get(button)?.timer);
    button.ariaDisabled = "true";
    places.set(button, { place, timer: setTimeout(() => (button.ariaDisabled = null), SETTLE_MILLISECONDS) });
  }
}

function ignoreStrayClick(event) {
  const button = event.target.closest("button[data-acts]");
  const byPointer = event.detail > 0;
  if (!button || !byPointer) return;
  noticeMoves();
  if (event.detail === 1 && !button.ariaDisabled) return;
  event.preventDefault();
  event.stopPropagation();
}

function ignoreHeldKey(event) {
  const presses = event.key === "Enter" ? "button, input, select" : event.key === " " && "button";
  if (event.repeat && presses && event.target.matches(presses)) event.preventDefault();
}

let frame = 0;
const noticeSoon = () => (frame ||= requestAnimationFrame(() => ((frame = 0), noticeMoves())));
new MutationObserver(noticeSoon).observe(document.body, {
  subtree: true,
  childList: true,
  attributeFilter: ["hidden", "open", "class"],
});
addEventListener("resize", noticeSoon);
addEventListener("click", ignoreStrayClick, { capture: true });
addEventListener("keydown", ignoreHeldKey, { capture: true });

/** A button that changes something on the server. With no `onclick` it sends its form. */
export const actingButton = (selector, label, attributes = {}) =>
  h(selector, { "data-acts": true, type: attributes.onclick && "button", ...attributes }, label);

/** Runs `action` unless one is under way in `area`, and shows there why it failed. Nothing typed is lost. */
export async function attempt(area, action) {
  if (area.ariaBusy === "true") return;
  area.ariaBusy = "true";
  area.querySelector(":scope > .error")?.remove();
  try {
    await action();
  } catch (error) {
    area.append(problem(error.message));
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

export const field = (label, control) => h("label", h("span", label), control);

export const select = (attributes, options, chosen) =>
  h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );

/**
 * Shows a form in place of the buttons in `row`. Back and Escape bring them back, with the focus on `opener`.
 * `submit` is given the button that was pressed, and the form closes if it succeeds.
 */
export function openForm(row, opener, { fields, buttons, submit, onclose }) {
  const openedAt = performance.now();
  let touched = false;
  function close() {
    const hadFocus = element.contains(document.activeElement);
    element.remove();
    row.hidden = false;
    if (hadFocus) opener.focus();
    onclose?.();
  }
  async function send(button) {
    if (!touched && performance.now() - openedAt < SETTLE_MILLISECONDS) return;
    await submit(button);
    close();
  }
  const back = h("button.quiet", { type: "button", onclick: close }, "Back");
  const element = form("form.answer", send, fields, h("div.actions", buttons, back));
  element.addEventListener("input", () => (touched = true));
  element.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && close());
  row.hidden = true;
  row.after(element);
  return { element, close, focus: () => (element.querySelector("input, textarea, select") ?? back).focus() };
}

/** A button that opens a form, for an action that cannot be undone. `terms()` is as for `openForm`. */
export function confirmed(label, terms) {
  const opener = h("button", { onclick: () => openForm(row, opener, terms()).focus() }, label);
  const row = h("div.actions", opener);
  return h("div.confirmed", row);
}
