"""Kaggle's API on loopback, for the real client, and stand-ins for Kaggle's machines.

The client is told to call http://localhost through a proxy. The fake is that proxy: it answers
every request itself, and forwards none.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

COMPETITION = "quora-insincere-questions-classification"
SUBMISSION = b"qid,prediction\na,0\nb,1\n"
FIRST_SUBMISSION_REF = 1000
DROP = object()  # As a scripted reply: do the work, then close the connection without answering.

# As sitecustomize.py, this makes the installed package fail to import.
HIDE_PACKAGE = "import sys\nsys.modules['quora_han'] = None\n"


def run_without_package(arguments, folder, mounts, python=sys.executable, hidden=(), **environment):
    """Run Python in `folder` as Kaggle does, where neither it nor a worker has the package.

    The `hidden` libraries cannot be imported either.
    """
    startup = folder.parent / "startup"
    startup.mkdir(exist_ok=True)
    hide_libraries = "".join(f"sys.modules[{name!r}] = None\n" for name in hidden)
    (startup / "sitecustomize.py").write_text(HIDE_PACKAGE + hide_libraries)
    folder.mkdir(exist_ok=True)
    return subprocess.run(
        [python, *arguments],
        cwd=folder,
        env={
            "PATH": os.environ["PATH"],
            "HOME": str(startup),
            "PYTHONPATH": str(startup),
            "CUDA_VISIBLE_DEVICES": "",
            "KAGGLE_INPUT_DIR": str(mounts),
            "KAGGLE_KERNEL_RUN_TYPE": "Batch",
            # Other BLAS routines round differently, which L-BFGS magnifies.
            **{key: value for key, value in os.environ.items() if key.startswith("OPENBLAS_")},
            **environment,
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


def stand_in_driver(folder, cards):
    """A PATH whose nvidia-smi lists GPUs that are not there."""
    listing = "; ".join(f"echo {index}" for index in range(cards))
    program = folder / "nvidia-smi"
    program.write_text(
        f'#!/bin/sh\nif [ $# = 0 ]; then echo "CUDA Version: 13.0"; else {listing}; fi\n'
    )
    program.chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def zipped(files):
    """The bytes of a zip that holds `files`, a dict of contents by name."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write_files(folder, files):
    """Make `folder` and write `files` in it, a dict of bytes by name."""
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


@dataclass
class Redirect:
    """A reply that sends the client to `url`."""

    url: str


@dataclass
class Session:
    """The run of one kernel version."""

    status: str = "COMPLETE"
    files: dict[str, bytes] = field(default_factory=lambda: {"submission.csv": SUBMISSION})
    log: str = "training\n"


class FakeKaggle:
    """One account on Kaggle, with one kernel.

    `script[method]` holds replies to give before the usual ones: an HTTP status, a JSON body, DROP,
    or None for the usual one. `requests[method]` holds every request that has come.
    """

    def __init__(self, folder: Path):
        self.folder = folder
        self.competition_files = {
            "train.csv": b"qid,question_text,target\nc,Why?,0\n",
            "test.csv": b"qid,question_text\na,Who?\nb,How?\n",
            "embeddings.zip": zipped({"glove.txt": "Why 0.5\n"}),
        }
        self.rules = {"evaluationMetric": "", "isKernelsSubmissionsOnly": False}
        self.models = {}  # By handle: the folder of a model that Kaggle hosts.
        self.archive = None  # Bytes to serve in place of a zip of `competition_files`.
        self.executes_kernels = False  # If not, each pushed version gets `next_session`.
        self.next_session = Session()
        self.missing_libraries = []  # An executed kernel cannot import these.
        self.script = defaultdict(list)
        self.requests = defaultdict(list)
        self.blobs = {}  # The bytes at each URL path, for uploads and downloads alike.
        self.blob_names = {}  # An upload's file name, by its path.
        self.datasets = defaultdict(list)  # By owner/slug: the files of each version.
        self.sessions = []  # One for each kernel version.
        self.submissions = []
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.kaggle = self
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        """Stop the server."""
        self.server.shutdown()
        self.server.server_close()

    def client_environment(self):
        """All that the client may see. Any other KAGGLE_API_ENVIRONMENT means the real Kaggle."""
        home = self.folder / "home"
        home.mkdir(parents=True, exist_ok=True)
        proxy = f"http://127.0.0.1:{self.server.server_port}"
        return {
            "PATH": os.environ["PATH"],
            **dict.fromkeys(("HOME", "KAGGLE_CONFIG_DIR", "TMPDIR"), str(home)),
            "KAGGLE_USERNAME": "dummy",
            "KAGGLE_KEY": "dummy",
            "KAGGLE_API_ENVIRONMENT": "LOCALHOST",
            "http_proxy": proxy,
            "https_proxy": proxy,
        }

    def answer(self, method, request):
        """Note a request, and return the next scripted reply or else the usual one."""
        self.requests[method].append(request)
        scripted = self.script[method].pop(0) if self.script[method] else None
        if scripted is None:
            return getattr(self, method)(request)
        if scripted is DROP:
            getattr(self, method)(request)
        return scripted

    def offer(self, name, content):
        """Keep `content` at a new URL, and return that."""
        path = f"/blobs/{len(self.blobs)}/{name}"
        self.blobs[path] = content
        return f"http://localhost{path}"

    def execute(self, request):
        """Run the pushed text on the competition's files and the uploaded ones."""
        machine = self.folder / f"machine-{len(self.sessions)}"
        mounts = machine / "input"
        working = machine / "working"
        for competition in request.get("competitionDataSources", []):
            write_files(mounts / "competitions" / competition, self.competition_files)
        for dataset in request.get("datasetDataSources", []):
            write_files(mounts / "datasets" / dataset, self.datasets[dataset][-1])
        for handle in request.get("modelDataSources", []):
            shutil.copytree(self.models[handle], mounts / "models" / handle.lower())
        script = machine / "script.py"
        script.write_text(request["text"], encoding="utf-8")
        done = run_without_package([script], working, mounts, hidden=self.missing_libraries)
        files = {
            path.relative_to(working).as_posix(): path.read_bytes()
            for path in sorted(working.rglob("*"))
            if path.is_file()
        }
        return Session("ERROR" if done.returncode else "COMPLETE", files, done.stdout)

    def session(self, request):
        """The run of the version that a request names."""
        return self.sessions[int(request["versionLabel"].removeprefix("v")) - 1]

    def dataset(self, request):
        """The versions of the dataset that a request names."""
        slug = request.get("datasetSlug") or request["slug"]
        return self.datasets[f"{request['ownerSlug']}/{slug}"]

    def add_dataset_version(self, request, files):
        """Make a new version from uploaded files."""
        uploaded = {self.blob_names[file["token"]]: self.blobs[file["token"]] for file in files}
        self.dataset(request).append(uploaded)
        return {"status": "ok", "ref": "ref", "url": "http://localhost/dataset"}

    # The API, under its own names.

    def GetCompetition(self, request):
        return self.rules

    def DownloadDataFiles(self, request):
        return Redirect(self.offer("archive.zip", self.archive or zipped(self.competition_files)))

    def StartBlobUpload(self, request):
        url = self.offer(request["name"], b"")
        token = urlsplit(url).path
        self.blob_names[token] = request["name"]
        return {"token": token, "createUrl": url}

    def GetDatasetStatus(self, request):
        return {"status": "READY"} if self.dataset(request) else 403

    def GetDataset(self, request):
        return {"currentVersionNumber": len(self.dataset(request))}

    def CreateDataset(self, request):
        return self.add_dataset_version(request, request["files"])

    def CreateDatasetVersion(self, request):
        return self.add_dataset_version(request, request["body"]["files"])

    def SaveKernel(self, request):
        if len(request["text"].encode()) >= 1_000_000:
            return 400
        self.sessions.append(self.execute(request) if self.executes_kernels else self.next_session)
        return {"ref": "ref", "url": "http://localhost/code", "versionNumber": len(self.sessions)}

    def GetKernelSessionStatus(self, request):
        status = self.session(request).status
        return {"status": status, "failureMessage": "It crashed" if status == "ERROR" else ""}

    def ListKernelSessionOutput(self, request):
        session = self.session(request)
        start = int(request.get("pageToken") or 0)
        end = start + 3  # Small pages, so that any real run spans several.
        page = list(session.files.items())[start:end]
        records = [{"stream_name": "stderr", "data": line} for line in session.log.splitlines(True)]
        return {
            "files": [{"fileName": name, "url": self.offer("file", data)} for name, data in page],
            "log": json.dumps(records),
            **({"nextPageToken": str(end)} if end < len(session.files) else {}),
        }

    def CreateCodeSubmission(self, request):
        if request["fileName"] not in self.sessions[request["kernelVersion"] - 1].files:
            return 400
        return self.add_submission(request["fileName"], request)

    def StartSubmissionUpload(self, request):
        return self.StartBlobUpload({"name": request["fileName"]})

    def CreateSubmission(self, request):
        return self.add_submission(self.blob_names[request["blobFileTokens"]], request)

    def add_submission(self, name, request):
        ref = FIRST_SUBMISSION_REF + len(self.submissions)
        self.submissions.append(
            {
                "ref": ref,
                "fileName": name,
                "date": "2026-01-01T00:00:00Z",
                "description": request["submissionDescription"],
                "status": "COMPLETE",
                "publicScore": "0.68123",
                "privateScore": "0.69456",
            }
        )
        return {"ref": ref, "message": "Submitted"}

    def GetSubmissionLimits(self, request):
        return {"numAllowedNow": 5 - len(self.submissions)}

    def ListSubmissions(self, request):
        return {"submissions": self.submissions}

    def GetSubmission(self, request):
        return self.submissions[int(request["ref"]) - FIRST_SUBMISSION_REF]


class Handler(BaseHTTPRequestHandler):
    """A POST calls the API method that ends its path. GET and PUT move blobs."""

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        method = self.path.rpartition("/")[2]
        answer = self.server.kaggle.answer(method, json.loads(self.read_body() or "{}"))
        if isinstance(answer, int):
            self.reply(answer, Retry_After=0)
        elif isinstance(answer, Redirect):
            self.reply(302, Location=answer.url)
        elif answer is not DROP:
            nested = answer["error"] if isinstance(answer.get("error"), dict) else answer
            status = nested.get("code", 200)
            self.reply(status, json.dumps(answer).encode(), Content_Type="application/json")

    def do_GET(self):
        content = self.server.kaggle.blobs[urlsplit(self.path).path]
        self.reply(200, content, Content_Type="application/octet-stream")

    def do_PUT(self):
        self.server.kaggle.blobs[urlsplit(self.path).path] = self.read_body()
        self.reply(200)

    def log_message(self, *arguments):
        pass
