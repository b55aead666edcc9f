"""A server in a thread of this process, and an engine that says what a test tells it to."""

import http.client
import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import transformers as hf
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from kvfold.server.app import build_app
from kvfold.server.listening import Server
from kvfold.server.service import Service
from kvfold.serving.requests import Delta, EngineStats, Failed, Finished, Started, Usage

# A template of the kind that reasoning models with tools have.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def _nested(inner):
    for _ in range(100):
        inner = {"items": inner}
    return inner


_CHAIN = {str(number): _nested({"$ref": f"#/$defs/{number + 1}"}) for number in range(200)}
HARMFUL_SCHEMAS = {
    "deep": {"$defs": _CHAIN | {"200": {"type": "string"}}, "$ref": "#/$defs/0"},
    "pattern": {"type": "string", "pattern": "^" + "a?" * 20_000 + "$"},
}


def byte_tokenizer(template=TEMPLATE, special_tags=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    core.add_tokens([AddedToken(tag, special=special_tags, normalized=False) for tag in tags])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)


class ScriptedEngine:
    """Answers every request with `script`, token by token, and then with `ending`: a finish reason or an error."""

    context_length = 4096

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.reset()

    def reset(self):
        self.script, self.ending, self.refusal, self.requests, self.cancelled = "Hello", "stop", None, [], []
        self.may_go_on = threading.Event()
        self.may_go_on.set()

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def submit(self, request, on_event, group=None):
        if self.refusal:
            raise self.refusal
        self.requests.append(request)
        threading.Thread(target=self._run, args=(request, on_event, self.may_go_on), daemon=True).start()
        cancelled = self.cancelled
        return SimpleNamespace(cancel=lambda: cancelled.append(request), pause=tuple, resume=tuple)

    def _run(self, request, on_event, may_go_on):
        ids, ending = self.tokenizer.encode(self.script), self.ending
        on_event(Started(usage := Usage(len(request.prompt), 3)))
        may_go_on.wait(10)
        stream = [decoders.DecodeStream(skip_special_tokens=request.skip_special_tokens) for _ in range(request.n)]
        for token in ids:
            for choice in range(request.n):
                on_event(Delta(choice, token, stream[choice].step(self.tokenizer.backend_tokenizer, token) or ""))
        if isinstance(ending, Exception):
            return on_event(Failed(ending))
        for choice in range(request.n):
            on_event(Delta(choice, self.tokenizer.eos_token_id, "", finish_reason=ending))
        return on_event(Finished(usage._replace(new_tokens=(len(ids) + 1) * request.n)))

    def stats(self):
        return EngineStats()

    def close(self, timeout=None):
        pass


def scripted_service(tokenizer=None, family="llama", **options):
    tokenizer = tokenizer or byte_tokenizer()
    model = SimpleNamespace(config=SimpleNamespace(model_type=family), generation_config=hf.GenerationConfig())
    return Service(ScriptedEngine(tokenizer), model, tokenizer, "tiny", **options)


class Running:
    def __init__(self, port, service):
        self.port, self.url, self.engine = port, f"http://127.0.0.1:{port}", getattr(service, "engine", None)

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, *arguments, **options):
        connection = self.send(*arguments, **options)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        is_json = response.getheader("content-type") == "application/json"
        return SimpleNamespace(
            status=response.status, headers=response.headers, text=text, json=json.loads(text) if is_json else None
        )


@contextmanager
def serving(service, drain=0, **options):
    ready = threading.Event()
    server = Server(build_app(service, **options), service.close, drain, ready.set)
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 15)  # so that an unread stream soon fills it
        listener.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert ready.wait(30)
        try:
            yield Running(listener.getsockname()[1], service)
        finally:
            server.should_exit = True
            thread.join(60)


def stream_events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def soon(condition, seconds=30):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.005)
    return condition()
