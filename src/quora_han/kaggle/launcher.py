"""A program that runs the `kaggle` client, and writes the last refusal that it met to a file.

The client prints neither a reason that is nested in the body, nor the status beside a reason.
"""

import json
import runpy
import sys
from contextlib import suppress
from pathlib import Path

import requests


def refusal_in(response: requests.Response) -> dict[str, object]:
    status, reason = response.status_code, ""
    if "json" in response.headers.get("Content-Type", ""):
        with suppress(ValueError, AttributeError, TypeError):
            body = response.json()
            detail = body["error"] if isinstance(body.get("error"), dict) else body
            reason = detail.get("message") or body.get("message") or body.get("error") or ""
            status = status if status >= 400 else max(status, body.get("code", 0))
    return {"status": status, "reason": str(reason)} if status >= 400 else {}


def main(record: Path) -> None:
    send = requests.Session.send

    def send_and_record(*arguments, **options):  # type: ignore[no-untyped-def]
        record.write_text("{}")
        response = send(*arguments, **options)
        record.write_text(json.dumps(refusal_in(response)))
        return response

    requests.Session.send = send_and_record
    runpy.run_module("kaggle", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(Path(sys.argv.pop(1)))
