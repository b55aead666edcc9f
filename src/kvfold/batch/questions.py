"""Answers questions about a document that has been read, as many at a time as can share a batch."""

from collections.abc import Sequence

from kvfold.batch.results import Outcome
from kvfold.errors import KVFoldError
from kvfold.hf.cache import Cache
from kvfold.hf.together import can_be_padded, generate_together
from kvfold.reader import Conversation, Reader


def answer_questions(reader: Reader, cache: Cache, questions: Sequence[str], max_new_tokens: int) -> list[Outcome]:
    """`cache` holds the reader's prefix, and is left as it is. A question that fails spoils no other."""
    outcomes: dict[int, Outcome] = {}
    groups: dict[tuple[int, int, int | None], tuple[Cache, dict[int, list[int]]]] = {}
    for index, question in enumerate(questions):
        try:
            prompt = reader.prompts.conversation([question])
            limit = min(max_new_tokens, reader.room_after(prompt) or max_new_tokens)
        except KVFoldError as error:
            outcomes[index] = {"error": str(error)}
            continue
        fork = Conversation(reader, cache).cache_for(prompt)
        kind = limit, fork.get_seq_length(), None if can_be_padded(fork, prompt) else len(prompt)
        groups.setdefault(kind, (fork, {}))[1][index] = prompt
    for (limit, *_), (fork, prompts) in groups.items():
        outcomes.update(zip(prompts, _answer(reader, fork, list(prompts.values()), limit), strict=True))
    return [outcomes[index] for index in range(len(questions))]


def _answer(reader: Reader, cache: Cache, prompts: list[list[int]], limit: int) -> list[Outcome]:
    try:
        answers = generate_together(reader.model, prompts, cache.fork(), limit)
    except KVFoldError as error:
        if len(prompts) == 1:
            return [{"error": str(error)}]
    else:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [{"answer": reader.tokenizer.decode(ids, **options).strip(), "new_tokens": len(ids)} for ids in answers]
    return [outcome for prompt in prompts for outcome in _answer(reader, cache, [prompt], limit)]
