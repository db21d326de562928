"""A stand-in for GitHub's REST API on loopback, written from GitHub's documentation.

This file is the protocol: tokens, paging, rate limits and injected faults. The endpoints are in
github_endpoints.py, and the repository that they speak of in github_project.py.
"""

import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tests.support.github_endpoints import ROUTES, Endpoints, Failure, Page

TOKEN = "ghs_writer0123456789"
READ_ONLY_TOKEN = "ghs_reader0123456789"
LATER_TOKEN = "ghs_nextjob0123456789"
HOURLY_ALLOWANCE = 1000


@dataclass
class Served:
    at: float
    verb: str
    path: str
    status: int = 0
    limited: bool = False


@dataclass
class Fault:
    pattern: str
    how: object
    times: float


class GitHubStandIn(Endpoints):
    def __init__(self, project, clock=time.time):
        super().__init__(project)
        self.clock = clock
        self.served = []
        self.remaining, self.reset = HOURLY_ALLOWANCE, int(clock()) + 3600
        self.expired = set()
        """Tokens of jobs that have ended, or have run for 24 hours."""
        self._faults = []
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()
        self._server.shutdown()
        self._server.server_close()

    def fail(self, pattern="", how=502, times=float("inf")):
        """Breaks requests whose "VERB path" holds `pattern`.

        `how` is a status, "secondary" (limit), "html" (a proxy's page), "hang", or "lost": the
        request takes effect, and its answer never arrives.
        """
        self._faults.append(Fault(pattern, how, times))

    def recover(self):
        self._faults.clear()
        self._released.set()
        self._released = threading.Event()

    def count(self, pattern=""):
        return sum(bool(re.search(pattern, f"{one.verb} {one.path}")) for one in self.served)

    def answer(self, verb, target, token, body):
        """(status, headers, document), or None to drop the connection."""
        url = urlsplit(target)
        released = self._released
        with self._lock:
            served = Served(self.clock(), verb, url.path)
            how = self._fault(f"{verb} {url.path}")
            headers = {}
            try:
                if how not in (None, "lost"):
                    self._inject(how, headers)
                self._admit(served, token, headers)
                served.status, document = self._route(verb, url, token, body, headers)
            except Failure as failure:
                served.status, document = failure.status, {"message": failure.message}
            self.served.append(served)
        if how == "hang":
            released.wait()
        if how == "html":
            return 200, {"Content-Type": "text/html"}, "<html>Sign in to the proxy</html>"
        return None if how in ("lost", "hang") else (served.status, headers, document)

    def _fault(self, request):
        for fault in self._faults:
            if fault.times > 0 and re.search(fault.pattern, request):
                fault.times -= 1
                return fault.how
        return None

    def _inject(self, how, headers):
        if how == "secondary":
            headers["Retry-After"] = "1"
            raise Failure(403, "You have exceeded a secondary rate limit.")
        raise Failure(how if isinstance(how, int) else 502, "Injected fault")

    def _admit(self, served, token, headers):
        if token not in (TOKEN, READ_ONLY_TOKEN, LATER_TOKEN) or token in self.expired:
            raise Failure(401, "Bad credentials")
        if served.at >= self.reset:
            self.remaining, self.reset = HOURLY_ALLOWANCE, int(served.at) + 3600
        exhausted = self.remaining == 0
        self.remaining = max(self.remaining - 1, 0)
        headers["X-RateLimit-Limit"] = HOURLY_ALLOWANCE
        headers["X-RateLimit-Remaining"] = self.remaining
        headers["X-RateLimit-Used"] = HOURLY_ALLOWANCE - self.remaining
        headers["X-RateLimit-Reset"] = self.reset
        headers["X-RateLimit-Resource"] = "core"
        hour = [one for one in [*self.served, served] if served.at - one.at < 3600]
        hour = [one for one in hour if not one.limited]
        minute = [one for one in hour if served.at - one.at < 60]
        too_fast = sum(1 if one.verb == "GET" else 5 for one in minute) > 900 or (
            served.verb == "POST"
            and any(
                sum(one.verb == "POST" for one in window) > most
                for window, most in ((minute, 80), (hour, 500))
            )
        )
        served.limited = exhausted or too_fast
        if exhausted:
            raise Failure(403, "API rate limit exceeded for installation ID 1.")
        if too_fast:
            headers["Retry-After"] = "60"
            raise Failure(403, "You have exceeded a secondary rate limit.")

    def _route(self, verb, url, token, body, headers):
        if url.path == "/user" or (verb != "GET" and token == READ_ONLY_TOKEN):
            raise Failure(403, "Resource not accessible by integration")
        query = dict(parse_qsl(url.query))
        if fork := re.fullmatch(r"/repos/([^/]+/[^/]+)/activity", url.path):
            return 200, self._paged(self.list_activity(fork[1], query), url.path, query, headers)
        for method, pattern, endpoint in ROUTES:
            match = re.fullmatch(f"/repos/{self.project.name}/{pattern}", url.path)
            if match and method == verb:
                document = endpoint(self, *map(unquote, match.groups()), body or query)
                if isinstance(document, Page):
                    document = self._paged(document, url.path, query, headers)
                return 201 if verb == "POST" else 200, document
        raise Failure(404, "Not Found")

    def _paged(self, page, path, query, headers):
        size, number = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        last = max(-(-len(page.items) // size), 1)
        links = {"prev": number - 1, "first": 1} if number > 1 else {}
        links |= {"next": number + 1, "last": last} if number < last else {}
        if links:
            headers["Link"] = ", ".join(
                f'<{self.url}{path}?{urlencode(query | {"page": to})}>; rel="{rel}"'
                for rel, to in links.items()
            )
        items = page.items[(number - 1) * size : number * size]
        return items if page.key is None else {**page.beside, page.key: items}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        token = (self.headers["Authorization"] or "").rpartition(" ")[2]
        answer = self.server.stand_in.answer(self.command, self.path, token, body)
        if answer is None:
            self.close_connection = True
            return
        status, headers, document = answer
        data = document if isinstance(document, str | bytes) else json.dumps(document)
        data = data if isinstance(data, bytes) else data.encode()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json; charset=utf-8"} | headers).items():
            self.send_header(name, str(value))
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        pass
