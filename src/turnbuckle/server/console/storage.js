// What the console keeps across a reload. It is kept for this tab alone, and signing out removes all of it.

const PREFIX = `turnbuckle:${location.pathname}:`;

/** One JSON value under a name of several parts. `get` gives null if there is none. */
export function stored(...name) {
  const key = PREFIX + JSON.stringify(name);
  return {
    get: () => JSON.parse(sessionStorage.getItem(key)),
    set: (value) => sessionStorage.setItem(key, JSON.stringify(value)),
    clear: () => sessionStorage.removeItem(key),
  };
}

/** What a person has typed and not yet sent. Someone else who signs in to this tab is not shown it. */
export const draftOf = (me, ...name) => stored("draft", me.tenant, me.name, ...name);

export function forgetEverything() {
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
}
