// A list of cards. New cards go last and settled ones stay, so that nothing jumps while someone reads.

import { get } from "./api.js";
import { callCard } from "./card.js";
import { h } from "./dom.js";
import { markdownRendered } from "./text.js";

const keyOf = ({ session_id, question_id }) => `${question_id} ${session_id}`;

export function callList({ me, signal }, { inSession = false } = {}) {
  const element = h("div.cards", { tabindex: -1 });
  /** By key, a promise of each card, so that one which is still being made is not made twice. */
  const cards = new Map();

  function make(state) {
    const onNext = (question_id) => addAfter(made, { session_id: state.session_id, question_id }).catch(() => {});
    const made = callCard(me, state, { signal, inSession, onNext });
    cards.set(keyOf(state), made);
    return made;
  }

  /** A call's next question goes under its last, since it may belong to a later page of the list. */
  async function addAfter(earlier, ids) {
    if (cards.has(keyOf(ids))) return;
    const state = await get("call", ids, signal);
    if (!cards.has(keyOf(ids))) (await earlier).element.after((await make(state)).element);
  }

  /** A card that is missing from `waiting` may only be on another page, so it asks the server about itself. */
  async function update(waiting) {
    const listed = new Map(waiting.map((state) => [keyOf(state), state]));
    const known = [...cards].map(async ([key, made]) =>
      listed.has(key) ? (await made).update(listed.get(key)) : (await made).refresh(),
    );
    const updated = Promise.allSettled(known);
    const added = await Promise.all(waiting.filter((state) => !cards.has(keyOf(state))).map(make));
    await markdownRendered();
    element.append(...added.map((card) => card.element));
    for (const { reason } of await updated) if (reason) throw reason;
  }

  async function clearSettled() {
    for (const [key, made] of cards) {
      const card = await made;
      if (card.isOpen()) continue;
      card.element.remove();
      cards.delete(key);
    }
  }

  return { element, update, clearSettled };
}
