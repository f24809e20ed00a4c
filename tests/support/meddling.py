"""An HTTP proxy on loopback that lists what passes, and can answer or alter it."""

import http.server
import threading

import httpx

_PASSED_HEADERS = ("content-type", "content-range", "retry-after", "location")


class Meddler:
    def __init__(self, url):
        self.rules = {}
        """By a word in the path: a function from the request and the real response to the one that is sent."""
        self.passed = []
        """Each request, with the size of its answer."""
        self._upstream = httpx.Client(base_url=url, trust_env=False, timeout=60, verify=False)  # no TLS
        meddler = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                request = meddler._upstream.build_request(
                    self.command, self.path, headers=self.headers.items(), content=body
                )
                response = meddler._answer(request)
                self.send_response(response.status_code)
                for name in response.headers.keys() & _PASSED_HEADERS:
                    self.send_header(name, response.headers[name])
                self.send_header("Content-Length", response.headers.get("content-length", len(response.content)))
                self.end_headers()
                try:
                    self.wfile.write(response.content)
                except ConnectionError:
                    self.close_connection = True

            do_POST = do_PUT = do_GET

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def asked(self, word):
        return [request for request, _ in self.passed if word in request.url.path]

    @property
    def moved(self):
        return sum(size for _, size in self.passed)

    def forward(self, request):
        return self._upstream.send(request)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._upstream.close()

    def _answer(self, request):
        response = self.forward(request)
        for word, rule in self.rules.copy().items():
            if word in request.url.path:
                response = rule(request, response)
        self.passed.append((request, len(response.content)))
        return response
