"""A real server process, on loopback."""

import http.client
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import psutil
import pytest
from test_images import claiming


@contextmanager
def serving(folder, *options):
    with subprocess.Popen(
        [sys.executable, "-m", "czsl_rt", "serve", "--model", folder, "--port=0", *options],
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            child.port = int(re.search(r"http://127\.0\.0\.1:(\d+)", child.stderr.readline())[1])
            with httpx.Client(base_url=f"http://127.0.0.1:{child.port}", trust_env=False, timeout=60) as child.client:
                yield child
        finally:
            child.terminate()
        assert "Traceback" not in child.stderr.read()


@pytest.fixture(scope="module")
def server(caila_folder):
    with serving(caila_folder, "--max-body-mb=1") as child:
        yield child


def metric(server, name):
    return float(re.search(rf"^{re.escape(name)} (.*)$", server.client.get("/metrics").text, re.M)[1])


def test_body_and_form_give_the_rows_of_predict(server, cli, caila_folder, photos):
    wanted = cli("predict", *photos[:2], "--model", caila_folder, "--top-k", 2, "--objs", "star,cross").rows()
    parameters = {"top_k": 2, "objs": "star, cross"}
    form = server.client.post(
        "/predict", params=parameters, files=[("images", (path.name, path.read_bytes())) for path in photos[:2]]
    ).json()
    body = server.client.post("/predict", params=parameters, content=photos[0].read_bytes()).json()
    assert [row["path"] for row in form + body] == [photos[0].name, photos[1].name, None]
    for found, row in zip(form + body, [*wanted, wanted[0]], strict=True):
        assert found["predictions"] == [pytest.approx(each, abs=2e-5) for each in row["predictions"]]
        assert found["share"] == pytest.approx(row["share"], abs=2e-5)


def test_refusals_name_their_cause(server, photos):
    good = photos[0].read_bytes()
    cases = [
        ({"content": good[:900]}, 422, "truncated"),
        ({"content": b""}, 422, "empty"),
        ({"content": str(photos[0])}, 422, "not an image"),  # a path is never opened
        ({"files": {"images": (None, str(photos[0]))}}, 422, "not its path"),
        ({"files": [("images", ("a.jpg", good)), ("images", (str(photos[0]), b""))]}, 422, "the file is empty"),
        ({"files": [("images", ("a.jpg", good))] * 65}, 400, "64"),
        ({"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=x"}}, 400, "multipart"),
        ({"content": good, "params": {"attrs": "gren"}}, 422, "did you mean 'green'"),
        ({"content": good, "params": {"top_k": 0}}, 422, "top_k"),
        ({"content": good, "params": {"bias": "nan"}}, 422, "finite"),
        ({"content": bytes(2 << 20)}, 413, "limit"),
        ({"content": iter([bytes(1 << 19)] * 3)}, 413, "limit"),
        ({"content": claiming(20_000, 20_000)}, 413, "pixels"),
    ]
    for request, status, cause in cases:
        response = server.client.post("/predict", **request)
        assert (response.status_code, cause in str(response.json()["detail"])) == (status, True), response.text


def test_health_docs_and_loopback(server):
    assert server.client.get("/health").json()["status"] == "ok"
    assert (
        "multipart/form-data"
        in server.client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
    )
    assert server.client.get("/docs").status_code == 200
    assert {connection.laddr.ip for connection in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}


def test_ten_thousand_requests_each_get_their_own_answer_in_flat_memory(server, model, photos):
    bodies = [*(path.read_bytes() for path in photos), b"junk", photos[0].read_bytes()[:900], b""]
    wanted = {world: list(model.predict(bodies, 1, world=world)) for world in ("closed", "open")}

    def client(numbers):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            for number in numbers:
                world = "open" if number % 7 else "closed"
                connection.request("POST", f"/predict?top_k=1&world={world}", bodies[number % 43])
                response, result = connection.getresponse(), wanted[world][number % 43]
                answer = json.load(response)
                assert response.status == (422 if result.error else 200)
                if result.error:
                    assert result.error in answer["detail"]
                else:
                    assert answer[0]["predictions"][0]["score"] == pytest.approx(result.predictions[0].score, abs=1e-5)

    memory = []
    with ThreadPoolExecutor(32) as pool:
        for count in (3000, 7000):
            list(pool.map(client, (range(first, count, 32) for first in range(32))))
            memory.append(psutil.Process(server.pid).memory_info().rss)
    assert memory[1] < 1.1 * memory[0]
    assert metric(server, "czsl_batch_images_sum") > 2 * metric(server, "czsl_batch_images_count")
    assert metric(server, "czsl_queue_requests") == 0


def test_full_queue_gets_429_and_shutdown_finishes_what_was_accepted(caila_folder, photos):
    body = photos[0].read_bytes()
    with (
        serving(caila_folder, "--max-queue=1") as server,
        closing(http.client.HTTPConnection("127.0.0.1", server.port)) as slow,
    ):
        slow.request("POST", "/predict", body[:100], {"Content-Length": str(len(body))})
        while metric(server, "czsl_queue_requests") < 1:
            assert server.poll() is None
        refused = server.client.post("/predict", content=body)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        server.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        slow.send(body[100:])
        assert len(json.load(slow.getresponse())[0]["predictions"]) == 5
        server.wait(30)
