"""How many of ten facts `kvfold ask --in-parts` finds, when they are planted across five parts.

python benchmarks/planted_facts.py [FLAGS OF ask, such as --model NAME]
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

PART_TOKENS = 300
FACTS = [
    ("The code of the boathouse door is 4817.", "What is the code of the boathouse door?", "4817"),
    ("The harbour cat is called Marmalade.", "What is the harbour cat called?", "marmalade"),
    ("The crane was built in 1962.", "In which year was the crane built?", "1962"),
    ("Ingrid Halvorsen keeps the lighthouse.", "Who keeps the lighthouse?", "halvorsen"),
    ("A winter mooring costs 735 pounds.", "What does a winter mooring cost?", "735"),
    ("The pilot boat is painted purple.", "What colour is the pilot boat?", "purple"),
    ("The spare anchor lies in the old bakery.", "Where is the spare anchor?", "bakery"),
    ("The committee meets every Thursday.", "On which day does the committee meet?", "thursday"),
    ("The sea wall is 412 metres long.", "How long is the sea wall?", "412"),
    ("The new ropes come from Portugal.", "Where do the new ropes come from?", "portugal"),
]
SUBJECTS = "The morning crew", "A visiting skipper", "The night watch", "One of the volunteers", "The clerk"
DEEDS = "swept the slipway", "checked the fenders", "mended a net", "read the tide table", "counted the buoys"
TIMES = "before the rain came", "while the tide was out", "after lunch", "as the fog lifted", "without any trouble"


def write_files(folder: Path) -> None:
    """Each fills most of a part, so that no two share one."""
    choose = random.Random(0)
    for number in range(5):
        sentences = [" ".join(map(choose.choice, (SUBJECTS, DEEDS, TIMES))) + "." for _ in range(15)]
        for fact, _, _ in FACTS[2 * number : 2 * number + 2]:
            sentences.insert(choose.randrange(len(sentences) + 1), fact)
        (folder / f"log-{number + 1}.txt").write_text(" ".join(sentences))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as store:
        write_files(Path(folder))
        flags = ["--in-parts", f"--part-tokens={PART_TOKENS}", "--max-new-tokens=40", "--json", "--store", store]
        flags += [f"--question={question}" for _, question, _ in FACTS]
        command = [sys.executable, "-m", "kvfold", "ask", folder, *flags, *sys.argv[1:]]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    records, found, named = list(map(json.loads, done.stdout.splitlines())), 0, 0
    for index, (record, (_, _, expected)) in enumerate(zip(records, FACTS, strict=True)):
        found += expected in record["answer"].lower()
        named += record["files"] == [f"log-{index // 2 + 1}.txt"]
        print(f"{expected:>10}: {record['answer']!r} {record['files']}")
    reused = sorted({record["cache"]["reused_tokens"] for record in records})
    print(f"{found} of {len(FACTS)} found, {named} with just the right file. Tokens reused by each question: {reused}")


if __name__ == "__main__":
    main()
