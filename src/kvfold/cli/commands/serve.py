"""`kvfold serve`: OpenAI's and Anthropic's protocols over HTTP."""

import gc
import os
import signal
import socket
from importlib.util import find_spec
from ipaddress import ip_address
from typing import Annotated

import typer

from kvfold.cli import options
from kvfold.cli.output import note
from kvfold.errors import BackendUnavailable, InvalidInput
from kvfold.terminal import one_line

_PACKAGES = ("fastapi", "uvicorn", "prometheus_client", "llguidance")


def register(app: typer.Typer) -> None:
    app.command()(serve)


def serve(
    context: typer.Context,
    model: options.Model = options.DEFAULT_MODEL,
    host: Annotated[str, typer.Option("--host", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option("--api-key", help="Clients must send it.", show_default="KVFOLD_API_KEY")
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Let anyone who can reach --host use the server.")
    ] = False,
    origins: Annotated[
        list[str] | None, typer.Option("--allow-origin", help="A web page's origin that may call. Repeatable.")
    ] = None,
    setting_text: options.SettingText = None,
    weights: options.Weights = None,
    store: options.Store = None,
    no_store: options.NoStore = False,
    store_always: Annotated[
        bool, typer.Option("--store-always", help='Store what is read even if a request says "store": false.')
    ] = False,
    max_bytes: Annotated[
        str | None, typer.Option("--max-bytes", help="For the cache, such as 2GB.", show_default="a quarter of memory")
    ] = None,
    max_running: Annotated[int, typer.Option("--max-running", min=1, help="Answers that decode together.")] = 64,
    max_waiting: Annotated[int, typer.Option("--max-waiting", min=1, help="Requests in the queue.")] = 512,
    thinking: Annotated[
        bool, typer.Option("--thinking", help="Let the model reason unless a request says no.")
    ] = False,
    no_draft: options.NoDraft = False,
    drain: Annotated[
        float, typer.Option("--drain-seconds", min=0, max=86400, help="How long requests may run on after a stop.")
    ] = 20,
    ray: Annotated[str | None, typer.Option("--ray", metavar="ADDRESS", help="A Ray cluster to run on.")] = None,
    replicas: Annotated[
        int | None, typer.Option("--replicas", min=1, help="On Ray.", show_default="one for each GPU, or each node")
    ] = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients, reusing all that it has read."""
    from kvfold.sizes import parse_size
    from kvfold.storage.prefixes.choice import store_unless_declined

    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise BackendUnavailable(f'kvfold serve needs {missing[0]}. Run pip install ".[serve]" in a clone.')
    if replicas is not None and ray is None:
        raise InvalidInput("--replicas needs --ray. Without it, one process uses all the cores.")
    if store_always and no_store:
        raise InvalidInput("--store-always and --no-store contradict each other. Give one of them.")
    key = _key(api_key, no_api_key)
    limit = None if max_bytes is None else parse_size(max_bytes, "--max-bytes")
    choice = store_unless_declined(store, no_store)
    with _bound(host, port, is_allowed_outside=key is not None or no_api_key) as listener:
        setting = options.chosen_setting(context)

        from kvfold.server.app import build_app
        from kvfold.server.listening import Server
        from kvfold.server.log import to_standard_error
        from kvfold.server.recipe import ServiceRecipe
        from kvfold.server.replicas import Replicas
        from kvfold.server.service import Answerer

        address, port = listener.getsockname()[:2]
        running = limit, max_running, max_waiting, thinking, store_always, not no_draft
        recipe = ServiceRecipe(model, model, setting, dtype, device, weights, choice, *running)
        answerer: Answerer
        if ray is None:
            answerer = recipe.start()
        else:
            answerer = Replicas(ray, replicas, recipe.from_anywhere(), f"kvfold-{socket.gethostname()}-{port}")
        if choice:
            note(f"Keeping what is read in {one_line(choice.location)}. --no-store turns that off.")
        app = build_app(answerer, key, [origin.rstrip("/") for origin in origins or ()], any_host=no_api_key)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        server = Server(app, answerer.close, drain, lambda: note(f"Serving {one_line(model)} with {setting} at {url}"))
        gc.freeze()  # or each full collection stalls every stream while it walks the libraries' objects
        # uvicorn raises the signal again once it has drained, and a clean stop is no failure.
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        try:
            with to_standard_error():
                server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)
            gc.unfreeze()
            answerer.close(0)


def _key(given: str | None, is_declined: bool) -> str | None:
    key = os.environ.get("KVFOLD_API_KEY") if given is None else given
    if key is not None and is_declined:
        raise InvalidInput("--no-api-key contradicts --api-key and KVFOLD_API_KEY. Give only one of them.")
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise InvalidInput("The API key must be printable ASCII, not empty, and with no space at either end.")
    return key


def _bound(host: str, port: int, is_allowed_outside: bool) -> socket.socket:
    """Before the model loads, so that a taken port is reported at once. It listens only when the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"--host {host!r} is not an address of this machine. Try 127.0.0.1.") from error
    if not is_allowed_outside and not ip_address(address[0]).is_loopback:
        raise InvalidInput(f"Other machines can reach {host}. Set --api-key, or allow that with --no-api-key.")
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InvalidInput(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from error
    return listener
