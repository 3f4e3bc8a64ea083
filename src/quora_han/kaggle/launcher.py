"""A program that runs the `kaggle` client, and notes why Kaggle refused its last request.

    python launcher.py REFUSAL_FILE ARGUMENTS...

The client prints neither a reason that is nested in the answer's body, nor the HTTP status beside
a reason. So this watches the client's requests, and writes both to REFUSAL_FILE as JSON. The file
holds {} if the last request succeeded or got no answer.

It adds one command, `competitions rules SLUG`, for two facts that the client never prints.
"""

import json
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import requests

FIRST_ERROR_STATUS = 400


def refusal_in(response: requests.Response) -> dict[str, int | str]:
    """The status and the reason of a refusal, or {} for any other answer.

    The reason may be in {"error": {"message": ...}}, {"message": ...} or {"error": ...}. An answer
    with HTTP 200 is a refusal too if its body has an error's "code".
    """
    status = response.status_code
    reason = ""
    if "json" in response.headers.get("Content-Type", ""):
        with suppress(ValueError, AttributeError, TypeError):  # The body may be any JSON, or none.
            body = response.json()
            error = body.get("error")
            nested_message = error.get("message") if isinstance(error, dict) else None
            reason = nested_message or body.get("message") or error or ""
            if status < FIRST_ERROR_STATUS:
                status = max(status, body.get("code", 0))
    if status < FIRST_ERROR_STATUS:
        return {}
    return {"status": status, "reason": str(reason)}


def print_rules(slug: str) -> None:
    """Print a competition's metric, and whether it takes only kernels, as JSON."""
    import kaggle  # Importing it logs in, so only the launched program does.
    from kagglesdk.competitions.types.competition_api_service import ApiGetCompetitionRequest

    request = ApiGetCompetitionRequest()
    request.competition_name = slug
    with kaggle.api.build_kaggle_client() as client:
        found = client.competitions.competition_api_client.get_competition(request)
    print(json.dumps([found.evaluation_metric, found.is_kernels_submissions_only]))


def main(refusal_file: Path) -> None:
    """Run the client on the arguments in `sys.argv`."""
    send = requests.Session.send

    def send_and_record(*arguments: Any, **options: Any) -> requests.Response:
        refusal_file.write_text("{}")  # If no answer comes, an earlier refusal is not the cause.
        response = send(*arguments, **options)
        refusal_file.write_text(json.dumps(refusal_in(response)))
        return response

    requests.Session.send = send_and_record
    if sys.argv[-3:-1] == ["competitions", "rules"]:
        print_rules(sys.argv[-1])
    else:
        runpy.run_module("kaggle", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(Path(sys.argv.pop(1)))
