// The box that starts a turn.

import { mayHaveArrived, post, randomKey } from "./api.js";
import { actingButton, form, select } from "./controls.js";
import { h } from "./dom.js";
import { draftOf } from "./storage.js";

/**
 * With no `sessionId` it starts a session. The draft keeps its Idempotency-Key until it is changed or sent,
 * so sending it again after a lost reply, or after a reload, cannot start a second turn.
 */
export function promptBox(me, sessionId, onStarted) {
  const draft = draftOf(me, "prompt", sessionId);
  const kept = draft.get() ?? {};
  let key = kept.key ?? randomKey();

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    element.requestSubmit();
  }
  const placeholder = sessionId ? "Send a prompt" : "Start a session";
  const text = h("textarea", { rows: 2, required: true, "aria-label": "Prompt", placeholder, onkeydown });
  text.value = kept.text ?? "";
  const agent = sessionId
    ? null
    : select(
        { "aria-label": "Agent to ask" },
        me.agents.map((name) => [name, name]),
        kept.agent,
      );

  async function submit() {
    const sentKey = key;
    const body = { prompt: text.value, session_id: sessionId, agent: agent?.value };
    const session = await post("turns", body, { headers: { "Idempotency-Key": key } }).catch((error) => {
      if (mayHaveArrived(error)) error.message += " Send the prompt again, unchanged: it will not run twice.";
      throw error;
    });
    if (key === sentKey) {
      // Otherwise the next prompt is already being typed.
      [text.value, key] = ["", randomKey()];
      draft.clear();
    }
    onStarted?.(session);
  }

  const hint = h("span.muted.hint", "Enter sends. Shift+Enter adds a line.");
  const element = form("form.prompt", submit, text, h("div.row", hint, agent, actingButton("button.primary", "Send")));
  element.addEventListener("input", () =>
    draft.set({ text: text.value, agent: agent?.value, key: (key = randomKey()) }),
  );
  return element;
}
