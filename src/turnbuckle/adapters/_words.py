"""What another program's model is told about a call that the gate did not admit."""

from __future__ import annotations

from turnbuckle._text import to_json
from turnbuckle.gate._request import NOT_RUN_AGAIN, Denied, Reported, Waiting


def in_words(session_id: str, ending: Denied | Waiting | Reported) -> str:
    match ending:
        case Denied(reason) if reason.startswith(NOT_RUN_AGAIN):
            return f"This call was cut off. {reason}"
        case Denied(reason):
            return f"This call was denied, and did not run. {reason}"
        case Reported(value):
            return value if isinstance(value, str) else to_json(value).decode()
    question = ending.questions[0]
    state, wanted = "has not run now", "to approve it"
    if question.kind == "outcome_unknown":
        state, wanted = "was started before, and was not run again", "to say what became of it"
    return (
        f"This call {state}. It waits for a person {wanted} (question {question.id} in session "
        f"{session_id}). {question.reason} Tell the user, and do not try another way to do the same. "
        "Once it is answered, make exactly the same call again."
    )
