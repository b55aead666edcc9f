"""Answers questions about one document, together on the engine."""

from collections.abc import Sequence

from kvfold.batch.results import Outcome
from kvfold.errors import KVFoldError
from kvfold.serving.answers import Answerer, Answering


def answer_questions(answerer: Answerer, questions: Sequence[str], max_new_tokens: int) -> list[Outcome]:
    """A question that fails spoils no other."""
    started: list[Answering | KVFoldError] = []
    for question in questions:
        try:
            started.append(answerer.submit([question], max_new_tokens))
        except KVFoldError as error:
            started.append(error)
    return [_outcome(x) if isinstance(x, Answering) else {"error": str(x)} for x in started]


def _outcome(answering: Answering) -> Outcome:
    try:
        answer = answering.wait()
    except KVFoldError as error:
        return {"error": str(error)}
    return {"answer": answer.text, "new_tokens": answer.new_tokens, "finish_reason": answer.finish_reason}
