"""The HTTP example, as a process of its own on the loopback address."""

import http.client
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import ROOT

FLAGS = "--port 0 --sampling --beam 3 -s src -t tgt --cpu --max-len-b 8 --mbr-word-confidence"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "stderr"


@pytest.fixture(scope="module")
def post(ivon_checkpoint, corpus, log):
    """From a request's body to the status and the JSON of its answer."""
    command = [sys.executable, ROOT / "examples/serve/server.py", ivon_checkpoint, corpus]
    command += FLAGS.split()
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as server,
    ):

        def send(body):
            text = body if isinstance(body, str) else json.dumps(body)
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("POST", "/translate", text, {"Content-Type": "application/json"})
                response = connection.getresponse()
                return response.status, json.load(response)

        try:
            started = re.match(r"serving on http://127.0.0.1:(\d+)/", server.stdout.readline())
            assert started, log.read_text()
            port = int(started[1])
            yield send
        finally:
            server.terminate()


def test_concurrent_requests_get_what_one_request_for_all_gets(post, corpus):
    def translations(*sources):
        status, answer = post({"sources": sources})
        assert status == 200
        return answer["translations"]

    lines = (corpus / "train.src-tgt.src").read_text().splitlines()[:24]
    expected = translations(*lines)
    with ThreadPoolExecutor(8) as clients:
        assert [each for (each,) in clients.map(translations, lines)] == expected
    assert len({each["output"] for each in expected}) > 12
    assert all(each["output"].startswith(each["words"][0]["text"]) for each in expected)
    assert all(span["end"] <= len(each["output"]) for each in expected for span in each["spans"])


def test_a_bad_source_fails_alone(post):
    status, answer = post({"sources": [7, "w1 w2", "\ud83d", ""], "seed": 2})
    number, good, surrogate, empty = answer["translations"]
    assert status == 200 and good["output"] and empty["output"] == ""
    assert number == {"error": "sources[0] is of type int; give a string"}
    assert surrogate["error"].startswith("sources[2] holds half of a character")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{", "could not understand"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep lists"),
        pytest.param('{"sources":' * 50_000, "nested too deeply", id="deep objects"),
        pytest.param("9" * 100_000, "could not understand", id="long number"),
        ({"sources": "w1"}, "send a JSON object such as"),
        ({"sources": ["w1"], "beam": 2}, "beam is no key"),
        ({"sources": ["w1"], "seed": "1"}, "seed must be a whole number"),
    ],
)
def test_a_bad_request_is_refused(post, body, message):
    status, answer = post(body)
    assert status == 400 and message in answer["error"]


def test_fairseq_does_not_take_over_the_log(post, log):
    post({"sources": []})
    assert "POST /translate" in log.read_text() and "| INFO |" not in log.read_text()
