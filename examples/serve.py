"""An exported model behind HTTP on loopback, with Flask.

python examples/serve.py MODEL 8000
curl 127.0.0.1:8000 --json '{"texts": ["Why is the sky blue?"]}'
"""

import sys

from flask import Flask, request

import quora_han

model = quora_han.load_model(sys.argv[1])
app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 10_000_000


@app.post("/")
def predict() -> tuple[dict, int]:
    texts = request.json.get("texts") if isinstance(request.json, dict) else None
    if not isinstance(texts, list):
        return {"error": 'Send {"texts": ["...", "..."]}.'}, 400
    try:
        return {"classes": model.classes, "probabilities": model.predict_proba(texts).tolist()}, 200
    except quora_han.InputError as error:
        return {"error": str(error)}, 400


app.run("127.0.0.1", int(sys.argv[2]) if sys.argv[2:] else 8000)
