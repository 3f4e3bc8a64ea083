"""An exported model behind HTTP on loopback, with Flask.

python examples/serve.py MODEL 8000
curl 127.0.0.1:8000 --json '{"texts": ["Why is the sky blue?"], "explain": true}'
"""

import sys

from flask import Flask, request

import quora_han

BEST_CLASSES = 3
DECIDING_WORDS = 5
MOST_EXPLAINED = 20  # Explaining a text costs a prediction for each of its words.

model = quora_han.load_model(sys.argv[1])
app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 10_000_000


@app.post("/")
def predict() -> tuple[dict, int]:
    body = request.json if isinstance(request.json, dict) else {}
    texts = body.get("texts")
    if not isinstance(texts, list):
        return {"error": 'Send {"texts": ["...", "..."]}.'}, 400
    if body.get("explain") and len(texts) > MOST_EXPLAINED:
        return {"error": f"At most {MOST_EXPLAINED} texts can be explained at once."}, 400

    try:
        probabilities = model.predict_proba(texts)
        decisions = model.decide(probabilities).tolist()
        answer = {
            "classes": model.classes,
            "probabilities": probabilities.tolist(),
            "predictions": [None if decision == "" else decision for decision in decisions],
            "top": model.best_classes(probabilities, BEST_CLASSES),
        }
        if body.get("explain"):
            answer["words"] = [deciding_words(text) for text in texts]
    except quora_han.InputError as error:
        return {"error": str(error)}, 400
    return answer, 200


def deciding_words(text: str) -> list[dict]:
    explanation = quora_han.explain(model, text)
    return [
        {"word": word.text, "effect": word.effect, "log_odds_effect": word.log_odds_effect}
        for word in explanation.strongest(DECIDING_WORDS)
    ]


app.run("127.0.0.1", int(sys.argv[2]) if sys.argv[2:] else 8000)
