"""Answers questions about one document, together on the engine."""

from collections.abc import Sequence

from kvfold.batch.results import Outcome
from kvfold.cache.sharing import shared_tokens
from kvfold.errors import KVFoldError
from kvfold.reader import Reader
from kvfold.serving.engine import Engine
from kvfold.serving.job import Job
from kvfold.serving.requests import Request, TooLarge


def answer_questions(engine: Engine, reader: Reader, questions: Sequence[str], max_new_tokens: int) -> list[Outcome]:
    """A question that fails spoils no other. They share only the document, so none changes another's answer."""
    requests: dict[int, Request] = {}
    outcomes: dict[int, Outcome] = {}
    for index, question in enumerate(questions):
        try:
            prompt = reader.prompts.conversation([question])
            reader.room_after(prompt)
            document = shared_tokens(reader.prefix, prompt[:-1])
            requests[index] = Request(prompt, max_new_tokens, boundaries=[document], share_all=False)
        except KVFoldError as error:
            outcomes[index] = {"error": str(error)}
    for index, job in {index: engine.submit(request) for index, request in requests.items()}.items():
        outcomes[index] = _outcome(job, reader)
    return [outcomes[index] for index in range(len(questions))]


def _outcome(job: Job, reader: Reader) -> Outcome:
    try:
        answer = job.result().choices[0]
    except TooLarge:
        return {"error": "The device ran out of memory. Try a smaller --format."}
    except KVFoldError as error:
        return {"error": str(error)}
    # As `ask` does, and unlike the engine's text, this shows an end token that is not a special one.
    text = reader.tokenizer.decode(answer.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return {"answer": text.strip(), "new_tokens": len(answer.token_ids)}
