"""What a Redis URL names (one server, Sentinels or a Cluster), and redis-py's client for it."""

import re
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import urlsplit

SCHEMES = (
    "redis://",
    "rediss://",
    "unix://",
    "redis+sentinel://",
    "rediss+sentinel://",
    "redis+cluster://",
    "rediss+cluster://",
)
SEVERAL_HOSTS = re.compile(
    r"(?P<scheme>rediss?)\+(?P<topology>sentinel|cluster)://(?P<user>[^/?]*@)?(?P<hosts>[^/?]+)"
    r"(?P<service>/[^/?@]*)?(?P<rest>[^@?]*(\?.*)?)"
)
# An `@` past the host shows that a `/`, `?` or `#` has cut the password short, and moved the host.
CUT_LOGIN = re.compile(r"redis[^:]*://[^/?#]*[/?#].*@", re.S)
TEXT_OPTION = re.compile(r"(?<=[?&])(\w*password|username|\w+_(user)?name|ssl_\w+)=[^&#]*")
PORTS = {"sentinel": 26379, "cluster": 6379}
CONNECTIONS = 50
# How long a silent host is given, so that the next can answer within a command's deadline.
NEXT_HOST_SECONDS = 0.75


class Address:
    def __init__(self, url: str) -> None:
        try:
            from redis.asyncio.connection import parse_url
        except ImportError as error:
            raise ImportError("A Redis bus needs the `redis` extra of simple-mcp-py") from error
        parts = SEVERAL_HOSTS.fullmatch(url)
        self.topology = parts["topology"] if parts else None
        self.options: dict[str, Any] = {"max_connections": CONNECTIONS}
        try:
            if CUT_LOGIN.match(TEXT_OPTION.sub("", url)):
                raise ValueError
            single = parts.expand(r"\g<scheme>://\g<user>\g<rest>") if parts else url
            self.options |= parse_url(single)
            if parts:
                self.options["ssl"] = bool(self.options.pop("connection_class", None))
                self._service = (parts["service"] or "").removeprefix("/")
                hosts = (parse_url(f"redis://{host}") for host in parts["hosts"].split(","))
                port = PORTS[parts["topology"]]
                self._hosts = [(host["host"], host.get("port", port)) for host in hosts]
        except (KeyError, ValueError):  # Its text may hold a part of the password.
            raise ValueError(
                f"A Redis URL starts with one of {', '.join(SCHEMES)}, "
                "and has valid hosts, ports and options, and a percent-encoded password"
            ) from None
        if self.topology == "sentinel" and not self._service:
            raise ValueError("A Sentinel URL names its service: redis+sentinel://HOSTS/SERVICE")
        if self.topology == "cluster" and (self._service not in ("", "0") or self.database):
            raise ValueError("Redis Cluster has only database 0")
        # redis-py would take any other path for database 0, which others may be using.
        if urlsplit(single).path.strip("/") and self.options.keys().isdisjoint({"db", "path"}):
            raise ValueError("A Redis URL's path is a database's number. For a name, use prefix=")
        self._cluster: Any = None
        self._discovered: list[Any] = []
        if parts:
            self.new_client(AsyncExitStack())  # It opens nothing yet, and refuses unknown options.

    @property
    def database(self) -> int:
        return int(self.options.get("db", 0))

    def new_client(self, closing: AsyncExitStack) -> Any:
        """A client that looks for the primary afresh. Its replies are bytes."""
        from redis.asyncio import BlockingConnectionPool, Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        options: dict[str, Any] = self.options | {
            "protocol": 2,
            "decode_responses": False,
            # We have deadlines. On Python 3.11, redis-py's own can swallow a cancellation.
            "socket_timeout": None,
            # A retry could publish twice, and would reconnect a subscriber in silence.
            "retry": Retry(NoBackoff(), 0),
        }
        if self.topology == "sentinel":
            client = self._through_sentinels(options, closing)
        elif self.topology == "cluster":
            client = self._to_cluster(options)
        else:
            client = Redis.from_pool(BlockingConnectionPool(**options))
        closing.push_async_callback(client.aclose)
        return client

    def _through_sentinels(self, options: dict[str, Any], closing: AsyncExitStack) -> Any:
        from redis.asyncio import Sentinel

        login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        brief = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), NEXT_HOST_SECONDS)
        sentinels = Sentinel(self._hosts, sentinel_kwargs=options | login | brief | {"db": 0})
        closing.push_async_callback(sentinels.aclose)
        return sentinels.master_for(self._service, **options)

    def _to_cluster(self, options: dict[str, Any]) -> Any:
        from redis.asyncio.cluster import ClusterNode, RedisCluster

        # The hosts of the URL may be the very ones that have failed.
        self._discovered = (self._cluster and self._cluster.get_nodes()) or self._discovered
        nodes = [*(ClusterNode(*host) for host in self._hosts), *self._discovered]
        options.setdefault("socket_connect_timeout", NEXT_HOST_SECONDS)
        self._cluster = RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)
        return self._cluster
