"""Serves a `Translator` over HTTP, to this machine only. See docs/python.md.

Any other flag, such as `--mbr-utility chrf`, is one of `fairseq-interactive`'s.
"""

import argparse
from dataclasses import asdict
from typing import Any

from flask import Flask, abort, request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import make_server

from fairseq_wumbr import Translation, Translator, WumbrError
from fairseq_wumbr.core.errors import exit_on_error

HOST = "127.0.0.1"
MAX_BODY_BYTES = 1_000_000


def create_app(translator: Translator) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES

    @app.post("/translate")
    def translate() -> dict[str, Any]:
        body = request.get_json()
        if not isinstance(body, dict) or not isinstance(body.get("sources"), list):
            abort(400, 'send a JSON object such as {"sources": ["Hallo"], "seed": 1}')
        if unknown := body.keys() - {"sources", "seed"}:
            abort(400, f"{min(unknown)} is no key of a request; send sources and seed")
        # With a seed, an answer does not depend on what other clients have asked.
        seed = body.get("seed", 1)
        try:
            results = translator.translate(body["sources"], seed=seed, return_errors=True)
        except WumbrError as error:
            abort(400, str(error))
        return {"translations": [to_json(each) for each in results]}

    @app.errorhandler(RecursionError)
    def refuse_nesting(_error: RecursionError) -> tuple[dict[str, Any], int]:
        return {"error": "the JSON is nested too deeply; send a list of strings as sources"}, 400

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> tuple[dict[str, Any], int]:
        return {"error": error.description}, error.code or 500

    return app


def to_json(result: Translation | WumbrError) -> dict[str, Any]:
    if isinstance(result, WumbrError):
        return {"error": str(result)}
    return {
        "output": "" if result.abstained else result.output,
        "abstained": result.abstained,
        "confidence": asdict(result.confidence),
        "words": result.words,
        "spans": result.spans,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoints", help="one, or several with : between them")
    parser.add_argument("data", help="the folder with their dictionaries")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    parser.add_argument("--beam", type=int)
    parser.add_argument("--sampling", action="store_true")
    parser.add_argument("--sentencepiece-model")
    args, flags = parser.parse_known_args()
    with exit_on_error():
        translator = Translator(
            args.checkpoints,
            args.data,
            beam=args.beam,
            sampling=args.sampling,
            sentencepiece_model=args.sentencepiece_model,
            flags=flags,
        )
    server = make_server(HOST, args.port, create_app(translator), threaded=True)
    print(f"serving on http://{HOST}:{server.server_port}/translate", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
