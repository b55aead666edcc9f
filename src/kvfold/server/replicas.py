"""Runs the service as Ray Serve replicas. This process keeps the socket, and sends each request to one of them."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from importlib import import_module

from prometheus_client.core import Metric

from kvfold.errors import BackendUnavailable, InvalidInput
from kvfold.ray_cluster import cause_of, connect, share_out
from kvfold.server.app import MAX_OPEN_REQUESTS
from kvfold.server.log import Record
from kvfold.server.problems import Problem, problem_of
from kvfold.server.recipe import ServiceRecipe
from kvfold.server.service import EVENT_STREAM, PROTOCOLS, Head, Output, Service, encoded, parsed, stream_bytes

_ROUTER = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
_ATTEMPTS = 3
_METRICS_SECONDS = 5
_SECONDS_TO_SAVE = 120


class _Replica:
    def __init__(self, recipe: ServiceRecipe) -> None:
        self._service: Service = recipe.start()

    async def context(self) -> int | None:
        return self._service.context

    async def answer(self, path: str, body: bytes) -> AsyncIterator[Head | bytes | Record]:
        async with aclosing(self._service.answer(path, body, record := Record())) as output:
            async for piece in output:
                yield piece
        yield record

    async def metrics(self) -> tuple[str, list[Metric]]:
        return import_module("ray.serve").get_replica_context().replica_id.unique_id, await self._service.metrics()

    async def __del__(self) -> None:
        """Ray Serve awaits this once the replica's requests have ended."""
        if hasattr(self, "_service"):
            await asyncio.to_thread(self._service.close, 0)


class Replicas:
    """`application` names them in the cluster, so that a server that was killed replaces its own when it restarts."""

    def __init__(self, address: str, count: int | None, recipe: ServiceRecipe, application: str) -> None:
        self.name, self._application = recipe.name, application
        self._ray = ray = connect(address)
        self._open, self._is_closing = 0, False
        self._idle = threading.Event()
        self._idle.set()
        try:
            self._serve = serve = import_module("ray.serve")
        except ImportError as error:
            ray.shutdown()
            raise BackendUnavailable('--ray needs Ray Serve. Run pip install "ray[serve]".') from error
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, resources = share_out(nodes, count, recipe.device)
        if lacking := [x for x in ("CPU", "GPU") if count * resources.get(f"num_{x.lower()}s", 0) > _total(nodes, x)]:
            ray.shutdown()
            raise InvalidInput(f"The cluster has too few {lacking[0]}s for {count} replicas. Ask for fewer.")
        deployment = serve.deployment(
            _Replica,
            name="replica",
            num_replicas=count,
            ray_actor_options=resources,
            max_ongoing_requests=MAX_OPEN_REQUESTS,
            max_constructor_retry_count=2,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=_SECONDS_TO_SAVE,
            logging_config={"enable_access_log": False},
            request_router_config={"request_router_class": _ROUTER},
        )
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        try:
            # With no proxy and no route, the only way in is through this process and its API key.
            serve.start(proxy_location="Disabled")
            self._handle = serve.run(deployment.bind(recipe), name=application, route_prefix=None)
            self.context: int | None = self._handle.context.remote().result()
        except BaseException as error:
            self.close(0)
            if not isinstance(error, Exception):
                raise
            causes = [line for line in str(error).splitlines() if line.startswith("kvfold.errors.")]
            cause = causes[-1].partition(": ")[2].rstrip(".") if causes else cause_of(error)
            raise BackendUnavailable(
                f"A replica cannot start: {cause}. Each node needs kvfold and the model."
            ) from error

    async def answer(self, path: str, body: bytes, record: Record) -> Output:
        head, call = None, None
        self._open += 1
        self._idle.clear()
        try:
            if self._is_closing:
                raise Problem(503, "The server is stopping.", "unavailable")
            handle = self._handle.options(stream=True, session_id=await asyncio.to_thread(_conversation, path, body))
            for _ in range(_ATTEMPTS):
                call, is_sending = handle.answer.remote(path, body), False
                try:
                    async for piece in call:
                        if isinstance(piece, Record):
                            vars(record).update(
                                vars(piece), arrived=record.arrived, status=piece.status or record.status
                            )
                            continue
                        if isinstance(piece, Head):
                            head = piece  # it waits for some of its body, so that another replica can still answer
                            continue
                        if not is_sending and head is not None:
                            is_sending = True
                            yield head
                        yield piece
                    call = None
                    return
                except (self._ray.exceptions.RayError, self._serve.exceptions.RayServeException):
                    if is_sending:
                        break
            problem = Problem(503, "The replica that had this request was lost. Send it again.", "unavailable")
            if not is_sending:
                raise problem
            record.refuse(problem)
            if head is not None and head.media_type == EVENT_STREAM:
                yield stream_bytes(
                    PROTOCOLS[path], [{"type": "error", "message": problem.message} | problem.body(path)]
                )
        except Exception as error:
            record.refuse(problem := problem_of(error))
            yield Head(problem.status)
            yield encoded(problem.body(path))
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()
            if call is not None:
                call.cancel()

    async def metrics(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        results = []
        with suppress(TimeoutError, self._serve.exceptions.RayServeException):  # no replica is running
            async with asyncio.timeout(_METRICS_SECONDS):
                results = await self._handle.broadcast("metrics").results_async(return_exceptions=True)
        for replica, metrics in (result for result in results if isinstance(result, tuple)):
            for metric in metrics:
                family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                family.samples += [x._replace(labels=x.labels | {"replica": replica}) for x in metric.samples]
        return list(families.values())

    def close(self, timeout: float | None = None) -> None:
        self._is_closing = True
        self._idle.wait(timeout)
        if self._ray.is_initialized():
            with suppress(Exception):  # the cluster may be gone already
                self._serve.delete(self._application)
            self._ray.shutdown()


def _conversation(path: str, body: bytes) -> str:
    """Requests that begin alike get one name, and Ray Serve sends each name to one replica for as long as it lives."""
    return str(parsed(path, body).affinity())


def _total(nodes: list[dict[str, float]], resource: str) -> float:
    return sum(node.get(resource, 0) for node in nodes)
