// The card of one call: all that bears on the answer, the means to give it, and then what became of the call.

import { answerControls } from "./answers.js";
import { get, mayHaveArrived, post } from "./api.js";
import { amount, badge, counted, facts, h, joined, redrawn, time } from "./dom.js";
import { argumentsOf, chips, diff, exact, literal, markdown, phrase, problem, prose, sessionLink } from "./text.js";

/** The statuses after which nothing more happens under this question. */
const FINAL = ["passed", "failed", "denied", "in_doubt", "asked_again", "withdrawn", "gone"];

const OUTCOMES = {
  answered: ["wait", "It has not run yet."],
  running: ["live", "It is running."],
  passed: ["good", "It ran and succeeded."],
  failed: ["bad", "It ran and failed."],
  denied: ["bad", "The rules then denied it, so it did not run."],
  in_doubt: ["bad", "It may or may not have taken effect."],
  asked_again: ["wait", "It did not run, and asks again in a new card."],
  expired: ["wait", "It expired before it ran."],
  withdrawn: ["plain", "Its turn ended before it ran."],
  gone: ["plain", "Its session has been erased or deleted."],
};

/** By the length of a period's name, which is the start of an ISO date. */
const PERIODS = { 7: " this month", 10: " today", 13: " this hour" };

const hasVoted = (me, { votes = [] }) => votes.some((vote) => vote.by === me.name);

const isOpen = (card) => !card.answered && !card.receipt && ["waiting", "expired"].includes(card.status);

function whoAnswered({ call, answered: { answer } }) {
  const names = [
    ...new Set([...(answer.kind === "approved" ? (call.votes ?? []) : []), answer].map((each) => each.by)),
  ];
  const by = joined(
    names.map((name) => phrase(name ?? "someone unnamed")),
    " and ",
  );
  if (answer.kind === "denied") return ["Denied by ", by, "."];
  if (answer.kind === "approved") return [answer.override_args ? "Edited and approved by " : "Approved by ", by, "."];
  return call.kind === "handoff"
    ? ["Reply sent by ", by, "."]
    : [`Reported as ${answer.failed ? "failed" : "succeeded"} by `, by, "."];
}

/** The tone and the words for a card that no longer waits. */
function outcomeOf(card) {
  const { status, answered, receipt } = card;
  const answer = answered?.answer;
  if (answer?.kind === "outcome") return [answer.failed ? "bad" : "good", whoAnswered(card)];
  if (answer?.kind === "denied") {
    return [
      "plain",
      [
        whoAnswered(card),
        card.call.kind === "approval" && " It did not run.",
        answer.message && h("div.muted", prose(answer.message)),
      ],
    ];
  }
  const [tone, sentence] = OUTCOMES[status];
  const next = card.standalone ? " It runs when its program makes the call again." : " It runs when its turn goes on.";
  return [
    tone,
    [
      answer && [whoAnswered(card), " "],
      sentence,
      status === "answered" && next,
      status === "in_doubt" && card.next_question_id && " A new card asks what happened.",
      status !== "passed" && receipt?.reason && h("div.muted", prose(receipt.reason)),
      answer?.override_args && argumentsOf(answer.override_args),
    ],
  ];
}

const warning = (title, ...content) => h("div.warning", h("strong", title), content);

function warningsOf({ kind, reason, repeats, also_repeats = [], labels = [] }) {
  const again =
    (repeats?.kind ?? "in_doubt") === "in_doubt"
      ? "This repeats a call that is in doubt"
      : "This repeats a call that has run";
  return [
    kind === "outcome_unknown"
      ? warning(
          "Nobody knows whether this call took effect",
          prose(reason),
          h("p", "Find out before you run it again."),
        )
      : repeats &&
        warning(
          again,
          repeats.reason && prose(repeats.reason),
          // The holder of a `once` target comes without its arguments.
          repeats.kind !== "once" &&
            h("p", "The earlier call: ", exact(`${repeats.tool_name} ${JSON.stringify(repeats.args ?? {})}`)),
          also_repeats.length > 0 && h("p", `It also repeats ${counted(also_repeats.length, "other attempt")}.`),
        ),
    labels.length > 0 &&
      warning("The agent had read untrusted text", h("p", "From ", joined(labels.map(phrase), ", "), ".")),
  ];
}

export const reviewers = ({ roles = [], approvers = 1 }) =>
  `${approvers} ${approvers === 1 ? "person" : "people"}${roles.length ? ` with the role ${roles.join(" or ")}` : ""}`;

function budgetLine({ left, limit, sum, per, scope, period, amount: needed }) {
  const whose = per === "store" ? "" : ` for this ${per === "principal" ? "person" : per}`;
  return h(
    "div",
    `${amount(left)} of ${amount(limit)}${sum ? "" : " calls"} left${PERIODS[period.length] ?? ""}${whose}`,
    per === "target" && [" (", exact(scope), ")"],
    ". ",
    Number(needed) > Number(left)
      ? h("strong.over", `This call’s ${amount(needed)} is over that.`)
      : `This call takes ${amount(needed)}.`,
  );
}

function factsOf({ call, budgets, agent, owner, tenant }) {
  const requester = call.requester?.id ?? owner;
  const votes = joined(
    (call.votes ?? []).map((vote) => phrase(vote.by)),
    ", ",
  );
  return facts([
    [
      "Asked by",
      requester ? [phrase(requester), tenant && [" of ", phrase(tenant)]] : h("span.muted", "Nobody was named"),
    ],
    ["Agent", joined([agent, ...(call.path ?? [])].filter(Boolean).map(exact), " → ")],
    ["Effects", chips(call.effects)],
    ["Targets", chips(call.targets)],
    ["Needs", (call.reviews ?? []).map((review) => h("div", phrase(reviewers(review))))],
    ["Votes so far", call.reviews?.length > 0 && (votes.length ? votes : "None")],
    ["Budget now", budgets.map(budgetLine)],
    ["Details", call.metadata && literal(call.metadata)],
    [new Date(call.expires_at) < new Date() ? "Expired" : "Expires", call.expires_at && time(call.expires_at)],
  ]);
}

function subjectOf(call, { changes = [], changed_arguments = [] }) {
  if (call.kind === "handoff") {
    const onfocus = (event) => event.target.select();
    return h("textarea.exact", { readonly: true, rows: 8, "aria-label": "Prompt to copy", onfocus }, call.args.prompt);
  }
  const others = Object.entries(call.args).filter(([name]) => !changed_arguments.includes(name));
  return [changes.map(diff), (others.length > 0 || !changes.length) && argumentsOf(Object.fromEntries(others))];
}

function conversationOf({ conversation = [], earlier, failure }, agent) {
  const line = ({ role, text }) =>
    role === "user"
      ? h("li.said.user", h("div.who", "User"), prose(text))
      : h("li.said", h("div.who", phrase(agent ?? "Agent")), markdown(text));
  if (failure) return h("p.muted", `The conversation could not be read. ${failure}`);
  return (
    conversation.length > 0 &&
    h(
      "ol.conversation",
      { "aria-label": "Conversation" },
      earlier && h("li.note", "Earlier messages are in the session."),
      conversation.map(line),
    )
  );
}

const damagedCard = ({ session_id, title, damage }) =>
  h("article.card", h("div.heading", h("h2", sessionLink(session_id, title)), badge("damaged")), problem(damage));

/**
 * Resolves once the card is complete, so that it never grows under the pointer. `update` takes a later state
 * of it and `refresh` fetches one. `onNext` is given the id of the question that the call goes on to ask.
 */
export async function callCard(me, first, { signal, inSession, onNext }) {
  const { session_id, question_id, call } = first;
  if (!call) return { element: damagedCard(first), update() {}, refresh() {}, isOpen: () => true };
  const ids = { session_id, question_id };
  const context = await get("call/context", ids, signal).catch((error) => ({ failure: error.message }));

  const outcome = h("div.outcome", { role: "status", tabindex: -1 });
  const details = h("div.details");
  const refusal = me.scopes.includes("approve") ? first.cannot_answer : "This token may not answer calls.";
  const controls = refusal ? null : answerControls(me, first, send);
  const element = h(
    "article.card",
    { "aria-label": `Call to ${call.tool_name}` },
    h(
      "div.heading",
      h("h2", exact(call.tool_name)),
      badge(call.kind),
      call.repeats && call.kind === "approval" && badge("repeat"),
      h("span.aside", call.asked_at && time(call.asked_at)),
    ),
    !inSession && h("div.title", sessionLink(session_id, first.title)),
    warningsOf(call),
    subjectOf(call, context),
    call.kind !== "outcome_unknown" && h("div.why", facts([["Why it asked", prose(call.reason)]])),
    h("div.grounds", details, !inSession && conversationOf(context, first.agent)),
    h("footer", controls?.element, outcome),
  );

  let [card, hasTried, hasLost, reads] = [first, false, false, 0];
  const showFacts = redrawn(details, factsOf);
  const showOutcome = redrawn(outcome, ({ card, cameSecond }) => {
    const [tone, words] = isOpen(card) ? ["open", whyWaiting(card)] : outcomeOf(card);
    outcome.dataset.tone = tone;
    return [cameSecond && h("strong", "Someone else answered first, so your answer was not recorded. "), words];
  });

  function whyWaiting({ call, status }) {
    if (status === "expired") return "It is too late to approve this call. Deny it, and its turn goes on.";
    if (hasVoted(me, call)) return "Your vote is recorded. The call waits for more.";
    return refusal && prose(refusal);
  }

  function update(latest) {
    if (isOpen(latest) && !isOpen(card)) return; // A list that was read before the answer has come late.
    card = latest;
    const hadFocus = controls?.element.contains(document.activeElement);
    if (isOpen(card)) {
      showFacts(card);
      controls?.update(card);
    } else {
      showFacts({ ...card, budgets: [] });
      controls?.finish();
    }
    if (card.status === "gone") element.replaceChildren(element.firstChild, element.lastChild); // heading and footer
    element.classList.toggle("settled", !isOpen(card));
    const isOthers = card.answered && card.answered.answer.by !== me.name && !hasVoted(me, card.call);
    showOutcome({ card, cameSecond: hasLost || (hasTried && isOthers) });
    if (hadFocus && (!isOpen(card) || document.activeElement.disabled)) outcome.focus({ preventScroll: true });
    if (card.next_question_id) onNext(card.next_question_id);
  }

  async function refresh() {
    if (FINAL.includes(card.status)) return;
    const read = ++reads;
    const latest = await get("call", ids, signal).catch((error) => {
      if (error.status !== 404) throw error;
      return { ...card, status: "gone", answered: null };
    });
    if (read === reads) update(latest);
  }

  /** Whatever the reply, the card then shows what is on record, which may be someone else's answer. */
  async function send(answer) {
    let failure;
    try {
      await post("answers", { session_id, answers: { [question_id]: answer } });
    } catch (error) {
      failure = error;
      if (mayHaveArrived(error)) error.message += " Your answer may not have arrived. It is safe to send it again.";
    }
    [hasTried, hasLost] = [true, Boolean(failure?.answered)];
    const reading = refresh().catch(() => {}); // The list's poll tries again, and reports a failure.
    if (!failure || failure.status) await reading;
    update(card);
    dispatchEvent(new Event("answered"));
    if (failure && isOpen(card)) throw failure;
  }

  update(first);
  return { element, update, refresh, isOpen: () => isOpen(card) };
}
