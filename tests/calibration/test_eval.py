"""`kvfold eval` reports what plain generation with the same cache gives."""

import json
import re
import sys
from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from checkpoints import run, save_model, tokenizer
from models import generate, logits, pair, prompt

import kvfold
from kvfold.documents.corpus import evaluation_corpus
from kvfold.evaluation import measure
from kvfold.evaluation.measure import Bench, Measurement
from kvfold.evaluation.plot import draw
from kvfold.evaluation.reading import families, read_family
from kvfold.evaluation.run import DEFAULT_SETTINGS, Evaluation, evaluate
from kvfold.evaluation.sizing import Sizer, best_fit
from kvfold.evaluation.tasks import TASKS, make_cases
from kvfold.evaluation.trials import make_trials
from kvfold.setting import Setting

SMALL = "--prompt-tokens", 256, "--scored-tokens", 3, "--trials", 2, "--task", "none"
TEXT = evaluation_corpus().documents[0].encode("ascii", "ignore").decode()
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}<assistant>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def bench(family="llama", count=3, tokens=256):
    return Bench(pair(family)[1], tokenizer(), make_trials(tokenizer(), [TEXT], count, tokens, 6, None))


@pytest.mark.parametrize(
    ("template", "opening", "closing"),
    [
        (TEMPLATE, "<user>There is", "\n\nWhat is the pass key?</><assistant>The pass key is "),
        (None, "There is", "\n\nQuestion: What is the pass key?\nAnswer: The pass key is "),
    ],
)
def test_trials_vary_key_depth_and_text(template, opening, closing):
    coder = tokenizer(chat_template=template)
    trials = make_trials(coder, [TEXT], 4, 1000, 20, None)
    assert len({tuple(x.answer) for x in trials}) == len({tuple(x.continuation) for x in trials}) == 4
    for trial in trials:
        text, key = coder.decode(trial.prompt), coder.decode(trial.answer)
        assert (len(text), len(trial.continuation), coder.decode(trial.question)) == (1000, 21, closing)
        assert text.startswith(opening)
        before, after = text.split(f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n")
        before = before.partition("remember it.\n\n")[2]
        assert before + after + coder.decode(trial.continuation) in TEXT
        assert len(before) / len(before + after) == pytest.approx(trial.depth, abs=0.01)


def test_the_default_length_shrinks_to_the_text_and_the_context():
    assert len(make_trials(tokenizer(), [TEXT], 2, None, 100, 600)[1].prompt) == 500
    trial = make_trials(tokenizer(), [TEXT[:300]], 2, None, 8, None)[1]
    assert TEXT[:300].endswith(tokenizer().decode(trial.continuation))
    assert len(trial.continuation) == 9


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "deepseek_v3"])
def test_figures_match_a_plain_loop(family):
    subject, (stock, model) = bench(family), pair(family)
    exact, lossy = subject.measure(Setting("exact")), subject.measure(Setting("fp8_e5m2"))
    expected, found = [], []
    for trial in subject.trials:
        whole = torch.tensor([trial.prompt + trial.continuation[:-1]])
        expected.append(logits(stock, whole)[0, 256:])
        cache = kvfold.prefill(model, whole[:, :256], kvfold.Cache(model, "fp8_e5m2"))
        assert lossy.nbytes == cache.nbytes
        found += [logits(model, column, cache)[0] for column in whole[:, 256:].split(1, 1)]
    expected, found = torch.cat(expected).log_softmax(-1), torch.cat(found).log_softmax(-1)
    targets = torch.tensor([trial.continuation[1:] for trial in subject.trials]).flatten()
    assert (exact.kl, exact.top1_agreement) == (0, 1)
    kl = torch.nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True)
    assert lossy.kl == pytest.approx(float(kl), rel=0.05)
    assert lossy.top1_agreement == pytest.approx((found.argmax(-1) == expected.argmax(-1)).float().mean().item())
    for result, predicted in ((exact, expected), (lossy, found)):
        assert result.perplexity == pytest.approx(
            torch.nn.functional.nll_loss(predicted, targets).exp().item(), rel=0.01
        )


@pytest.mark.parametrize("batch_tokens", [1, 8192])
def test_a_key_counts_only_if_greedy_decoding_gives_all_of_it(batch_tokens, monkeypatch):
    monkeypatch.setattr(measure, "_BATCH_TOKENS", batch_tokens)
    subject = bench()
    said = [
        generate(pair("llama")[0], torch.tensor([x.prompt + x.question]))[0][0, -6:].tolist() for x in subject.trials
    ]
    answers = said[0], [*said[1][:5], said[1][5] ^ 1], said[2][:2]
    subject.trials = [trial._replace(answer=answer) for trial, answer in zip(subject.trials, answers, strict=True)]
    result = subject.measure(Setting("exact"))
    assert result.found_after == result.found_in_prompt == [True, False, True]


def test_a_policy_is_asked_both_in_the_prompt_and_after_it():
    subject, setting, model = bench(count=2), Setting.parse("exact+snapkv:0.7"), pair("llama")[1]
    answers = []
    for trial, seen in zip(subject.trials, (256, -1), strict=True):
        ids = torch.tensor([trial.prompt + trial.question])
        cache = kvfold.prefill(model, ids[:, :seen], subject.new_cache(setting))
        answers.append(generate(model, ids, cache)[0][0, -6:].tolist())
    subject.trials = [trial._replace(answer=answer) for trial, answer in zip(subject.trials, answers, strict=True)]
    result = subject.measure(setting)
    assert (result.found_after, result.found_in_prompt) == ([True, False], [False, True])


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "gemma4_text"])
def test_the_default_settings_run_or_say_why_not(family):
    subject, settings = bench(family, 2), list(map(Setting.parse, (*DEFAULT_SETTINGS, "int8+think:0.4")))
    result = evaluate(subject.model, subject.tokenizer, "", subject.trials, settings, replays_once=True)
    assert list(result.failed) == (["int8+think:0.4"] if family == "deepseek_v3" else [])
    assert all(x.kl > 0 and x.nbytes < result.results[0].nbytes for x in result.results[1:])


def test_the_shared_flags_add_a_setting(folder, capsys):
    flags = "--evict", "keydiff", "--budget", 64, "--prune", 0.5, "--setting", "int4+h2o:0.5"
    results = json.loads(run(capsys, "eval", "--model", folder, *SMALL, *flags, "--json")[1])["results"]
    assert [result["setting"] for result in results] == ["exact", "int4+h2o:0.5", "int8+keydiff:64+think:0.5"]


@pytest.mark.parametrize("length", [100, 3000])
@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("llama", "exact"),
        ("llama", "int4"),
        ("gemma2", "int8"),
        ("llama", "int4+kvzip:0.75"),
        ("llama", "int4+matching:256"),
        ("llama", "int8+think:0.5"),
        ("llama", "int8+keydiff:0.8"),
        ("llama", "int4+snapkv:128"),
        ("gemma2", "int8+keydiff:0.5"),
        ("qwen3_next", "int8"),
        ("qwen3_next", "int8+keydiff:0.75"),
    ],
)
def test_projected_bytes_are_near_the_real_ones(family, spec, length):
    subject, setting = bench(family, 1, 1024), Setting.parse(spec)
    (real,) = read_family(subject.model, subject.tokenizer, [setting], prompt(length).tolist())
    size, peak = Sizer(subject).project(setting, length)
    assert 0.98 <= size / real.cache.nbytes <= (1.25 if setting.evict else 1.05)
    assert 0.98 <= peak / real.peak_nbytes <= 1.35


def test_a_sparse_setting_shows_what_it_read_and_counts_its_summaries():
    long, setting = bench(count=1, tokens=1300), Setting.parse("int8+sparse:2")
    plain, sparse = (long.measure(x) for x in (Setting("int8"), setting))
    assert 0.2 < sparse.read_fraction < plain.read_fraction == 1
    real = long.read(setting, prompt(3500).tolist()).nbytes
    assert Sizer(bench()).project(setting, 3500)[0] == pytest.approx(real, rel=0.02)


def test_the_best_setting_keeps_the_keys_and_then_has_the_lowest_kl():
    exact = Measurement("exact", 1, 0.0, 1.0, 1.0, [True, False], [True, False], 1.0, 0, 100)
    results = [
        exact,
        replace(exact, setting="lucky", kl=0.3, projected_nbytes=20, found_after=[True, True]),
        replace(exact, setting="good", kl=0.2, projected_nbytes=50),
        replace(exact, setting="forgetful", kl=0.1, projected_nbytes=10, found_after=[False, False]),
    ]
    assert [best_fit(results, limit).setting for limit in (100, 99, 49, 19)] == ["exact", "good", "lucky", "forgetful"]
    assert best_fit(results, 9) is None
    results[2] = replace(results[2], projected_peak_nbytes=100)
    assert best_fit(results, 99).setting == "lucky"


def test_each_tasks_answers_follow_from_its_text():
    coder = tokenizer()
    cases = make_cases(coder, list(TASKS), 2, 1500, None)
    assert [case.task for case in cases] == [name for name in TASKS for _ in range(2)]
    for case in cases:
        text, question = coder.decode(case.prompt).partition("\n\n")[2], coder.decode(case.question)
        assert 1350 < len(case.prompt) <= 1500
        if case.task == "vt":
            expected = re.findall(r"\d+", question)[:1]
            for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", text):
                expected += [name] * (source in expected)
            del expected[0]
        elif case.task in ("cwe", "fwe"):
            expected = [word for word, _ in Counter(re.findall("[a-z]+", text)).most_common(len(case.answers))]
        else:
            expected = re.findall(re.search(r"The secret .* is", question)[0] + r" ([-\w]+)", text)
        assert sorted(expected) == sorted(case.answers)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_tasks_are_scored_by_answer_and_by_agreement(family):
    subject, coder = bench(family, 1), tokenizer()
    cases = [case._replace(reply_tokens=4 + n) for n, case in enumerate(make_cases(coder, ["vt", "fwe"], 1, 300, None))]
    said = [generate(pair(family)[0], torch.tensor([x.prompt + x.question]))[0][0, -6:].tolist() for x in cases]
    subject.cases = [cases[0]._replace(answers=[coder.decode(said[0][:4]), "absent"]), cases[1]]
    exact, lossy = (subject.measure(Setting.parse(x)).tasks for x in ("exact", "int2+streamingllm:0.9"))
    assert [x.correct.mean for x in exact.values()] == [0.5, 0, 0.25]
    assert exact["all"].correct.error == pytest.approx(0.25)
    assert lossy["all"].agreement.mean < exact["all"].agreement.mean == 1


def test_ratios_that_share_a_reading_give_what_each_gives_alone():
    subject, settings = bench(), [Setting.parse(f"int4+{x}") for x in ("matching:0.5", "kvzip:0.5", "matching:0.7")]
    family, other = families(settings)
    assert (family, other) == (settings[::2], settings[1:2])
    arguments, prompts = (subject.model, subject.tokenizer), [subject.trials[0].prompt]
    shared, (alone,) = (read_family(*arguments, x, prompts) for x in (family, family[1:]))
    assert shared[1].peak_nbytes == pytest.approx(alone.peak_nbytes, rel=0.1)
    assert torch.equal(*(logits(subject.model, prompt(3), x.cache) for x in (shared[1], alone)))


def test_quantised_weights_are_compared_with_the_models_own(folder, capsys):
    out = run(capsys, "eval", "--model", folder, *SMALL, "--task", "fwe", "-s", "int8", "--weights", "int4", "--json")[
        1
    ]
    results = json.loads(out)["results"]
    assert [(x["setting"], x["weights"]) for x in results] == [("exact", None), ("exact", "int4"), ("int8", "int4")]
    assert results[0]["kl"] == 0 < results[1]["kl"]
    assert list(results[1]["tasks"]) == ["fwe", "all"]


def test_ratios_are_joined_by_lines_and_their_labels_keep_apart():
    exact = Measurement("exact", 1000, 0.0, 1.0, 1.0, [True], [True], 1.0, 0)
    close = [
        replace(exact, setting=f"int4+{x}:0.{n}", nbytes=200 - n, kl=0.1) for x in ("h2o", "kvzip") for n in (5, 6)
    ]
    results = [exact, replace(exact, setting="int8", nbytes=500, kl=0.001), *close]
    axes = draw(Evaluation("m", "float32", "cpu", "", 9, 9, [0.5], results, {}, None, None, None)).axes[0]
    assert [len(bars.lines[0].get_xdata()) for bars in axes.containers] == [1, 2, 2]
    assert [label.get_text() for label in axes.texts] == ["0.5", "0.6"] * 2
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(axes.texts, 2))


def test_the_default_run_prints_writes_and_draws(folder, tmp_path, capsys):
    files = "--output", tmp_path / "a.json", "--plot", tmp_path / "a.png"
    code, out, err = run(capsys, "eval", "--model", folder, *SMALL, "--task", "niah_single_1", *files)
    document = json.loads((tmp_path / "a.json").read_text())
    assert (code, document["failed"], document["depths"]) == (0, {}, [0.25, 0.75])
    assert [result["setting"] for result in document["results"]] == list(DEFAULT_SETTINGS)
    for result, line in zip(document["results"], out.splitlines()[2:], strict=True):
        assert line.startswith(f"| {result['setting']} ")
        assert f"{result['kl']:.5f}" in line
    assert "built-in text" in err
    assert "finds no key even uncompressed" in err
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_memory_limit_names_a_setting(folder, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(f"id;body\n1;{'word ' * 200}\n")
    common = "eval", tmp_path / "a.csv", "--column", "body", "--model", folder, *SMALL, "--context-length", 10_000
    code, out, _ = run(capsys, *common, "-s", "int4", "--format", "int8", "--memory-limit", "2 MiB", "--json")
    document = json.loads(out)
    assert (code, document["best"], document["memory_limit"]) == (0, "int8", 2 << 20)
    out = run(capsys, *common, "-s", "int4", "--memory-limit", "1kB")[1]
    assert "No measured setting fits 10,000 tokens in 1.0 kB. The smallest is int4" in out


def test_a_setting_that_fails_costs_the_others_nothing(folder, capsys, monkeypatch):
    monkeypatch.setattr(Setting, "cache_options", lambda self, _: {"max_bytes": 1 if self.format == "int4" else None})
    code, out, err = run(capsys, "eval", "--model", folder, *SMALL, "-s", "int4", "-s", "int8")
    assert code == 1
    assert "| int8 " in out
    assert "int4 could not run" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-s int3", "int3"),
        ("--memory-limit 2GB", "needs --context-length"),
        ("--memory-limit lots --context-length 9", "not a size"),
        ("--context-length 40000", "context is 32,768"),
        ("--prompt-tokens 20", "at least"),
        ("--prompt-tokens 32768", "leaves"),
        ("--task hard", "niah_single_1"),
        ("short.txt", "too short"),
        ("short.txt -o short.txt", "another name"),
        ("-o absent/a.json", "Cannot write"),
        ("--plot a.pdf", ".png"),
        ("--plot a.png", "[plot]"),
    ],
)
def test_mistakes_are_refused_before_the_run(flags, message, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    (tmp_path / "short.txt").write_text("A few words.")
    code, out, err = run(capsys, "eval", "--model", folder, *flags.split())
    assert (code, out) == (1, "")
    assert message in err
