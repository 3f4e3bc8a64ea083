"""The `kaggle` commands, driving the real client against the loopback fake.

The `kaggle` fixture forks the client from a warm process. Tests without it start the client anew.
"""

import base64
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from conftest import ROOT, write_task
from fake_kaggle import COMPETITION, DROP, SUBMISSION, FakeKaggle, Session, write_files, zipped
from warm_client import WarmClient

import quora_han
from quora_han.cli.main import main
from quora_han.cli.options import chosen_settings
from quora_han.core.contest import ContestRules
from quora_han.core.errors import RunError
from quora_han.data.vector_files import VectorFile
from quora_han.data.vector_sets import locate_vector_file
from quora_han.data.vector_store import STORE_FILES, build_store
from quora_han.kaggle import client, project

slow = pytest.mark.slow
OUTPUT = Path("runs/kaggle/dummy/quora-han-v1")
DATASET = "dummy/quora-han-vectors-glove"
PUSH = ("push", "--owner", "dummy")
UPLOAD = ("upload-vectors", "store", "--owner", "dummy")
RUNNING = {"status": "RUNNING"}


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Time passes only by sleeping, and sleeping takes none."""
    slept = []
    monkeypatch.setattr(client, "sleep", slept.append)
    monkeypatch.setattr(client, "monotonic", lambda: sum(slept))
    return slept


@pytest.fixture(autouse=True, scope="module")
def each_kernel_built_once():
    """A push bundles twice, which is most of its time. The source does not change here."""
    build_script = project.build_script
    scripts = {}

    def build_once(*arguments):
        key = repr(arguments)
        if key not in scripts:
            scripts[key] = build_script(*arguments)
        return scripts[key]

    with mock.patch.object(project, "build_script", build_once):
        yield


@pytest.fixture
def fake(tmp_path, monkeypatch):
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    service = FakeKaggle(tmp_path / "kaggle")
    yield service
    service.close()


@pytest.fixture(scope="session")
def warm_client():
    with closing(WarmClient()) as warm:
        yield warm


@pytest.fixture
def kaggle(fake, capsys, warm_client):
    """Runs `quora-han kaggle ...` with nothing in the environment but the way to the fake."""
    warm_subprocess = SimpleNamespace(Popen=warm_client.popen, DEVNULL=subprocess.DEVNULL)

    def run(*arguments, code=0, **changes):
        environment = {k: v for k, v in (fake.client_environment() | changes).items() if v}
        capsys.readouterr()
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.object(client, "subprocess", warm_subprocess),
            mock.patch.object(sys, "argv", ["quora-han", "kaggle", *arguments]),
            pytest.raises(SystemExit) as exited,
        ):
            sys.exit(main())
        out, err = capsys.readouterr()
        assert (exited.value.code or 0) == code, err
        assert "Traceback" not in err
        return SimpleNamespace(out=out, err=err)

    return run


def make_store(text="Why 0.5 1\nnot 2 3\n"):
    Path("glove.txt").write_text(text)
    build_store(VectorFile(Path("glove.txt")), Path("store"))


@pytest.fixture
def finished(fake):
    """The arguments that submit version 1, which has finished and been fetched."""
    fake.sessions.append(Session())
    write_files(OUTPUT, {"submission.csv": SUBMISSION})
    Path("kernel-metadata.json").write_text('{"id": "dummy/quora-han", "title": "Quora HAN"}')
    return "submit", "--version", "1"


@slow
def test_round_trip_from_download_to_score(fake, kaggle):
    sample = files("quora_han") / "sample"
    names = ("train.csv", "test.csv", "sample_submission.csv", "embeddings.zip")
    fake.competition_files = {name: (sample / name).read_bytes() for name in names}
    fake.executes_kernels = True

    kaggle("download")
    build_store(locate_vector_file(Path("input/embeddings.zip")), Path("store"))
    assert kaggle("upload-vectors", "store").out == f"{DATASET}\n"
    del fake.competition_files["embeddings.zip"]  # So the uploaded files are the only vectors.
    small = [f"--set={pair}" for pair in ("folds=2", "epochs=1", "units=4")]
    pushed = kaggle("push", "--vectors", "store", "--preset", "han", *small)

    assert "eligible" in pushed.err
    assert len(fake.datasets[DATASET]) == 1
    assert fake.requests["SaveKernel"][0]["datasetDataSources"] == [DATASET]
    assert json.loads(Path("kernel-metadata.json").read_text())["dataset_sources"] == []
    for name, content in fake.sessions[0].files.items():
        assert (OUTPUT / name).read_bytes() == content
    assert (OUTPUT / "run/metrics.json").is_file()
    assert not fake.submissions
    assert kaggle("submit").out == "Public score: 0.68123\nPrivate score: 0.69456\n"


# Other competitions


def serve_task(fake, folder, task):
    fake.competition_files = {
        p.name: p.read_bytes() for p in write_task(folder, task).glob("*.csv")
    }


@slow
def test_another_competition_is_remembered_and_gets_the_uploaded_store(fake, kaggle, tmp_path):
    serve_task(fake, tmp_path / "files", "multiclass")
    fake.executes_kernels = True
    kaggle("download", "--competition", "openings")
    small = ["--preset", "han", *(f"--set={pair}" for pair in ("folds=2", "epochs=1", "units=4"))]
    assert "embed glove" in kaggle(*PUSH, *small, code=2).err and not fake.sessions
    build_store(locate_vector_file(tmp_path / "files/embeddings.zip"), Path("store"))
    kaggle(*UPLOAD)
    pushed = kaggle(*PUSH, *small)

    [sent] = fake.requests["SaveKernel"]
    assert (sent["competitionDataSources"], sent["datasetDataSources"]) == (["openings"], [DATASET])
    assert "eligible" not in pushed.err and "sample_submission.csv" in pushed.err
    assert (OUTPUT / "submission.csv").read_text().startswith("id,opening\n1000,")
    assert "ran on openings" in kaggle("submit", "--competition", "other", code=2).err
    assert "Public score" in kaggle("submit").out
    assert fake.requests["CreateCodeSubmission"][0]["competitionName"] == "openings"


@slow
def test_a_linear_kernel_for_another_competition_needs_no_vectors(fake, kaggle, tmp_path):
    serve_task(fake, tmp_path / "files", "multilabel")
    fake.executes_kernels = True
    kaggle(*PUSH, "--competition", "moods", "--preset", "tfidf")
    assert (OUTPUT / "submission.csv").read_text().startswith("id,rude,why,how\n")
    assert json.loads(Path("kernel-metadata.json").read_text())["competition_sources"] == ["moods"]


@slow
def test_an_encoder_is_uploaded_and_the_kernel_runs_from_it(fake, kaggle, tmp_path, tiny_encoder):
    serve_task(fake, tmp_path / "files", "multiclass")
    fake.executes_kernels = True
    fake.missing_libraries = ["tensorflow"]
    shutil.copytree(tiny_encoder, "My BERT")
    Path("My BERT/pytorch_model.bin").write_text("stays at home")
    settings = ["--set=encoder=My BERT", "--set=folds=2", "--set=epochs=1"]
    done = kaggle(*PUSH, "--competition", "moods", "--preset", "transformer", *settings)
    assert "breaks the rules" not in done.err and b"stays at home" not in fake.blobs.values()
    assert (OUTPUT / "submission.csv").read_text().startswith("id,opening\n")
    attached = json.loads(Path("kernel-metadata.json").read_text())["dataset_sources"]
    assert attached == ["dummy/quora-han-encoder-my-bert"]
    fake.executes_kernels = False
    done = kaggle(*PUSH, "--competition", COMPETITION)
    assert "breaks the rules" in done.err and "is unchanged" in done.err


def test_a_runs_file_is_uploaded_once(fake, kaggle):
    write_files(Path("run"), {"submission.csv": b"id,target\n1,0\n", "metrics.json": b"{}"})
    assert "only a kernel's output" in kaggle("submit", "--run", "run", code=2).err
    assert "Public score" in kaggle("submit", "--run", "run", "--competition", "tweets").out
    assert "already submitted" in kaggle("submit", "--run", "run").err
    [sent] = fake.requests["CreateSubmission"]
    assert sent["competitionName"] == "tweets"
    assert fake.blobs[sent["blobFileTokens"]] == b"id,target\n1,0\n"


def test_a_download_never_mixes_two_competitions(fake, kaggle):
    kaggle("download", "--competition", "first")
    assert "already holds" in kaggle("download").err
    for slug in ("second", COMPETITION):
        assert "--force" in kaggle("download", "--competition", slug, code=2).err
    assert "not a competition's slug" in kaggle("download", "--competition=-p", code=2).err
    assert fake.requests["DownloadDataFiles"] == [{"competitionName": "first"}]


# Download


def test_download_unpacks_once_and_keeps_the_users_files(fake, kaggle):
    write_files(Path("input"), {"train.csv": b"mine"})
    assert "Kept the existing input/train.csv" in kaggle("download").err
    found = {path.name: path.read_bytes() for path in Path("input").iterdir()}
    assert found == fake.competition_files | {"train.csv": b"mine"}
    kaggle("download")
    assert len(fake.requests["DownloadDataFiles"]) == 1
    kaggle("download", "--force")
    assert Path("input/train.csv").read_bytes() == fake.competition_files["train.csv"]


def test_download_explains_missing_credentials(fake, kaggle):
    result = kaggle("download", code=1, KAGGLE_USERNAME=None, KAGGLE_KEY=None)
    assert "kaggle auth login" in result.err
    assert not fake.requests


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (403, f"{COMPETITION}/rules"),
        pytest.param({"code": 403, "message": "No"}, f"{COMPETITION}/rules", marks=slow),
        pytest.param(401, "kaggle auth login", marks=slow),
    ],
)
def test_download_explains_a_refusal(fake, kaggle, reply, message):
    fake.script["DownloadDataFiles"] = [reply]
    assert message in kaggle("download", code=1).err
    assert len(fake.requests["DownloadDataFiles"]) == 1


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (zipped({"train.csv": "x", "../../../escaped": "x"}), "outside the input folder"),
        (zipped({"train.csv": "x" * 500})[:200], "not a whole zip"),
    ],
    ids=["escaping", "cut-off"],
)
def test_a_bad_archive_leaves_nothing_behind(fake, kaggle, archive, message):
    fake.archive = archive
    assert message in kaggle("download", code=1).err
    assert list(Path().rglob("*")) == [Path("input")]


# Datasets


@slow
def test_upload_creates_then_skips_then_adds_a_version(fake, kaggle):
    make_store()
    Path("store/notes.txt").write_text("private")
    kaggle(*UPLOAD)
    assert fake.datasets[DATASET] == [{n: Path("store", n).read_bytes() for n in STORE_FILES}]
    assert fake.requests["CreateDataset"][0]["isPrivate"]
    assert {path.name for path in Path("store").iterdir()} == {*STORE_FILES, "notes.txt"}

    assert "unchanged" in kaggle(*UPLOAD).err
    assert len(fake.datasets[DATASET]) == 1

    make_store("How 0.5 1\nnot 2 3\n")  # The same matrix, under another token.
    fake.script["GetDataset"] = [{"currentVersionNumber": 1}] * 2  # Still the old one, and ready.
    fake.script["GetDatasetStatus"] = [None, None, {"status": "BLOBS_RECEIVED"}]
    log = kaggle(*UPLOAD).err
    assert log.index("2: not listed") < log.index("2: blobs_received") < log.index("2: ready")
    assert b"How" in fake.datasets[DATASET][1]["tokens.json"]


@slow
@pytest.mark.parametrize("method", ["CreateDataset", "CreateDatasetVersion"])
def test_upload_notices_an_error_on_which_the_client_exits_0(fake, kaggle, method):
    make_store()
    fake.datasets[DATASET] = [{}] if method == "CreateDatasetVersion" else []
    fake.script[method] = [{"status": "error", "error": "Storage quota exceeded"}]
    assert "Storage quota exceeded" in kaggle(*UPLOAD, code=1).err


@slow
def test_upload_gives_up_on_a_failed_version_and_is_not_misled_by_a_429(fake, kaggle):
    make_store()
    fake.datasets[DATASET] = [{}]
    fake.script["GetDatasetStatus"] = [429, None, {"status": "FAILED"}]
    assert "as failed" in kaggle(*UPLOAD, code=1).err
    assert "CreateDataset" not in fake.requests


def test_upload_refuses_a_folder_that_is_no_store(fake, kaggle):
    assert "quora-han embed" in kaggle(*UPLOAD, code=2).err
    assert not fake.requests


# Push


@pytest.mark.slow
def test_push_sends_the_bundle_and_follows_its_own_version(fake, kaggle):
    fake.sessions.append(Session("ERROR"))
    fake.script["GetKernelSessionStatus"] = [RUNNING]
    key = "0123456789abcdef"
    result = kaggle("push", "--set", "epochs=3", KAGGLE_KEY=key, VERBOSE="1", VERBOSE_OUTPUT="1")

    sent = fake.requests["SaveKernel"][0]
    assert sent["text"] == Path("kernel/kernel.py").read_text(encoding="utf-8")
    assert '"epochs": 3' in sent["text"]
    assert sent["slug"] == "dummy/quora-han"
    assert (sent["enableGpu"], sent["isPrivate"], sent["enableInternet"]) == (True, True, False)
    assert sent["competitionDataSources"] == [COMPETITION]
    assert "datasetDataSources" not in sent
    assert {call["versionLabel"] for call in fake.requests["GetKernelSessionStatus"]} == {"v2"}
    assert Path(result.out.strip()).read_bytes() == SUBMISSION
    assert "CreateCodeSubmission" not in fake.requests
    written = "".join(path.read_text() for path in Path().rglob("*") if path.is_file())
    assert key not in result.out + result.err + written


def test_a_client_that_is_started_anew_passes_on_kaggles_reason(fake):
    fake.script["ListSubmissions"] = [{"error": {"code": 400, "message": "Closed for good"}}]
    with (
        mock.patch.dict(os.environ, fake.client_environment(), clear=True),
        pytest.raises(client.KaggleError, match=r"HTTP 400.*Closed for good"),
    ):
        client.run_client("competitions", "submissions", COMPETITION)


def test_the_client_is_never_asked_to_print_its_authorization_header(fake):
    environment = fake.client_environment() | {"VERBOSE": "1", "VERBOSE_OUTPUT": "1"}
    with mock.patch.dict(os.environ, environment, clear=True):
        said = client.run_client("competitions", "submissions", COMPETITION)
    assert "No submissions found" in said
    assert base64.b64encode(b"dummy:dummy").decode() not in said


def accepted(**extra):
    return {"ref": "ref", "url": "http://localhost/code", "versionNumber": 1, **extra}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"error": "Maximum GPU session count reached"}, "Maximum GPU session count reached"),
        (accepted(invalidDatasetSources=["a/b"]), "without the dataset ['a/b']"),
        pytest.param(accepted(invalidCompetitionSources=["c"]), "/rules", marks=slow),
        pytest.param({"error": {"code": 400, "message": "No quota"}}, "No quota", marks=slow),
        pytest.param(403, "logged in as dummy", marks=slow),
        pytest.param(DROP, "may have started the version", marks=slow),
    ],
)
def test_a_failed_push_is_explained_and_not_repeated(fake, kaggle, reply, message):
    fake.script["SaveKernel"] = [reply]
    assert message in kaggle(*PUSH, code=1).err
    assert len(fake.requests["SaveKernel"]) == 1
    assert "GetKernelSessionStatus" not in fake.requests


@slow
def test_push_outlasts_rate_limits_and_lost_answers(fake, kaggle):
    fake.script["SaveKernel"] = [429]
    fake.script["GetKernelSessionStatus"] = [429, DROP]
    fake.script["ListKernelSessionOutput"] = [503]
    assert "HTTP 429" in kaggle(*PUSH).err
    assert len(fake.sessions) == 1
    assert (OUTPUT / "submission.csv").read_bytes() == SUBMISSION


@slow
@pytest.mark.parametrize(
    "first",
    [
        404,
        {"code": 404, "message": "No runs found"},
        {"error": {"code": 404, "message": "No runs found"}},
    ],
    ids=["bare", "flat", "nested"],
)
def test_push_keeps_polling_until_the_version_has_a_run(fake, kaggle, first):
    fake.script["GetKernelSessionStatus"] = [first, {"status": "NEW_SCRIPT"}]
    assert "not started" in kaggle(*PUSH).err
    assert (OUTPUT / "submission.csv").read_bytes() == SUBMISSION


@slow
def test_a_version_that_never_starts_is_given_up_long_before_the_timeout(fake, kaggle, monkeypatch):
    monkeypatch.setattr("quora_han.kaggle.push.START_SECONDS", 2)
    fake.next_session = Session("NEW_SCRIPT")
    assert "still not started after 2 s" in kaggle(*PUSH, code=1).err


@slow
def test_a_lasting_rate_limit_ends_with_advice(fake, kaggle, monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 1)
    fake.script["SaveKernel"] = [429, 429]
    assert "Try again in a few minutes" in kaggle(*PUSH, code=1).err


def test_a_failed_run_shows_the_end_of_its_log_and_cannot_be_submitted(fake, kaggle):
    log = "".join(f"step {step}\n" for step in range(100)) + "error: \x1b[2Jout of memory\n"
    fake.next_session = Session("ERROR", log=log)
    shown = kaggle(*PUSH, code=1).err
    assert "ended as ERROR. It crashed" in shown
    assert "step 99\nerror: \\x1b[2Jout of memory" in shown
    assert "step 10\n" not in shown
    assert "no checked output" in kaggle("submit", code=2).err


@slow
@pytest.mark.parametrize(
    ("session", "message"),
    [
        (Session(files={}, log=""), "holds no submission.csv"),
        (Session(files={"submission.csv": b"qid,prediction\na,0.3\nb,1\n"}), "submission.csv"),
        (Session(files={"submission.csv": b"qid,prediction\na,0\n"}), "input/test.csv"),
        (Session("CANCEL_ACKNOWLEDGED"), "ended as CANCEL_ACKNOWLEDGED"),
    ],
)
def test_a_run_without_a_valid_submission_fails(fake, kaggle, session, message):
    write_files(Path("input"), fake.competition_files)
    fake.next_session = session
    assert message in kaggle(*PUSH, code=1).err
    assert not OUTPUT.exists()


@slow
def test_after_the_deadline_the_same_version_can_be_followed_again(fake, kaggle):
    fake.script["GetKernelSessionStatus"] = [RUNNING]
    shown = kaggle(*PUSH, "--timeout", "0", code=1).err
    assert "still running" in shown
    assert "push --resume --version 1" in shown
    assert kaggle("push", "--resume").out.strip() == str(OUTPUT / "submission.csv")
    assert len(fake.requests["SaveKernel"]) == 1


@slow
def test_after_ctrl_c_the_same_version_can_be_followed_again(fake, kaggle):
    fake.next_session = Session("RUNNING")
    with subprocess.Popen(
        [Path(sys.executable).with_name("quora-han"), "kaggle", *PUSH],
        env=fake.client_environment() | {"PYTHONPATH": str(ROOT / "src")},
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert any(": running" in line for line in command.stderr)
        os.killpg(command.pid, signal.SIGINT)
        assert "push --resume --version 1" in command.stderr.read()
    assert command.returncode != 0
    fake.sessions[0].status = "COMPLETE"
    kaggle("push", "--resume", "--version", "1")
    assert len(fake.requests["SaveKernel"]) == 1


@slow
def test_a_smoke_version_runs_and_is_never_submitted(fake, kaggle):
    sample = files("quora_han") / "sample"
    names = ("train.csv", "test.csv", "embeddings.zip")
    fake.competition_files = {name: (sample / name).read_bytes() for name in names}
    fake.executes_kernels = True
    shown = kaggle(*PUSH, "--smoke", "--preset", "tfidf").err
    assert "documents a second" in shown and "would fit 1 of 1 models" in shown
    assert "train_rows = 4000" in (OUTPUT / "run/config.toml").read_text()
    assert '"train_rows": 4000' not in Path("kernel/kernel.py").read_text(encoding="utf-8")
    assert "smoke test" in kaggle("submit", code=2).err
    assert not fake.submissions


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("push", "--set", "epoks=1"), "epochs"),
        (("push", "--vectors", "nowhere"), "not a finished vector store"),
        (("push", "--resume"), "Nothing has been pushed"),
        (("push", "--resume", "--smoke"), "pushes nothing"),
        (("push", "--version", "2"), "goes with --resume"),
        (("submit",), "Nothing has been pushed"),
    ],
)
def test_bad_options_stop_before_any_call(fake, kaggle, arguments, message):
    assert message in kaggle(*arguments, code=2).err
    assert not fake.requests


# Submit


def test_submit_names_the_version_and_spends_one_submission(fake, kaggle, finished):
    assert "Public score: 0.68123" in kaggle(*finished, "-m", "first try").out
    assert "Public score: 0.68123" in kaggle(*finished).out
    assert fake.requests["CreateCodeSubmission"] == [
        {
            "competitionName": COMPETITION,
            "kernelOwner": "dummy",
            "kernelSlug": "quora-han",
            "kernelVersion": 1,
            "fileName": "submission.csv",
            "submissionDescription": "[dummy/quora-han/1] first try",
        }
    ]


@slow
@pytest.mark.parametrize(("reply", "message"), [(429, "HTTP 429"), (403, "/rules")])
def test_a_refused_submission_is_not_retried(fake, kaggle, finished, reply, message):
    fake.script["CreateCodeSubmission"] = [reply]
    assert message in kaggle(*finished, code=1).err
    assert len(fake.requests["CreateCodeSubmission"]) == 1


@slow
@pytest.mark.parametrize(
    "reply",
    [
        {"error": {"code": 403, "message": "Late entries are closed"}},
        {"error": {"code": 400, "message": "Late entries are closed"}},
        {"code": 400, "message": "Late entries are closed"},
    ],
    ids=["nested 403", "nested 400", "flat 400"],
)
def test_a_refusal_shows_kaggles_reason_and_the_websites_route(fake, kaggle, finished, reply):
    fake.script["CreateCodeSubmission"] = [reply]
    shown = kaggle(*finished, code=1).err
    assert "Late entries are closed" in shown and "Submit to Competition" in shown
    assert "/rules" not in shown and "may have counted" not in shown
    assert "0.68123" in kaggle(*finished).out and "ListSubmissions" not in fake.requests


@slow
@pytest.mark.parametrize("reply", [DROP, 500], ids=["counted", "not counted"])
def test_after_a_lost_answer_submit_looks_before_it_sends_again(fake, kaggle, finished, reply):
    fake.script["CreateCodeSubmission"] = [reply]
    assert "may have counted" in kaggle(*finished, code=1).err
    assert "0.68123" in kaggle(*finished).out
    assert len(fake.submissions) == 1


@slow
def test_a_scoring_error_is_shown_and_again_submits_anew(fake, kaggle, finished):
    fake.script["GetSubmission"] = [404, {"status": "ERROR", "errorDescription": "Bad rows"}]
    assert "Bad rows" in kaggle(*finished, code=1).err
    kaggle(*finished, "--again")
    assert len(fake.submissions) == 2


# Waiting


def test_polling_backs_off_and_stops_at_its_deadline(pauses):
    with pytest.raises(RunError, match="The kernel is still queued after 200 s"):
        client.wait_for("The kernel", lambda: ("queued", None), 200)
    assert pauses == [2, 4, 8, 16, 32, 60, 60, 18]


def test_a_call_that_never_answers_is_ended(fake, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_LIMIT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        environment = fake.client_environment() | {"http_proxy": proxy, "https_proxy": proxy}
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            pytest.raises(client.KaggleError, match="no answer"),
        ):
            client.run_client("kernels", "status", "dummy/quora-han/1")


# The first real push.

METADATA = Path("kernel-metadata.json")
MODEL = "keras/deberta-v3/Transformers/base/2"
OTHER = ("--competition", "spooky")


def edit_metadata(**changes):
    METADATA.write_text(json.dumps(json.loads(METADATA.read_text()) | changes))


def test_what_the_user_wrote_in_the_metadata_is_sent_and_what_we_attached_is_not(fake, kaggle):
    make_store()
    kaggle(*PUSH, *OTHER, "--vectors", "store", "--docker-image", "gcr.io/old@sha256:1")
    assert json.loads(METADATA.read_text())["dataset_sources"] == [DATASET]
    edit_metadata(
        dataset_sources=[DATASET, "friend/lexicon"],
        model_sources=["friend/bert/pytorch/small/1"],
        machine_shape="NvidiaL4",
        enable_internet=True,
        id_no=123,
    )
    shutil.rmtree("runs")  # As in a fresh copy of the project.
    pushed = kaggle(*PUSH, "--competition", COMPETITION)
    sent = fake.requests["SaveKernel"][-1]
    assert sent["datasetDataSources"] == ["friend/lexicon"]
    assert sent["modelDataSources"] == ["friend/bert/pytorch/small/1"]
    assert sent["competitionDataSources"] == [COMPETITION] and "id" not in sent
    assert (sent["dockerImage"], sent["machineShape"]) == ("gcr.io/old@sha256:1", "NvidiaL4")
    assert not sent["enableInternet"] and "enable_internet is set back to false" in pushed.err
    assert "attaches friend/lexicon, friend/bert" in pushed.err

    kaggle(*PUSH, "--docker-image", "")
    assert "dockerImage" not in fake.requests["SaveKernel"][-1]
    edit_metadata(dataset_sources="friend/lexicon")
    assert '"dataset_sources" must be a list' in kaggle(*PUSH, code=2).err


def test_a_hosted_encoder_is_attached_without_an_upload_until_the_preset_changes(fake, kaggle):
    assert "uses none" in kaggle(*PUSH, "--kaggle-model", MODEL, code=2).err
    hosted = (*PUSH, "--preset", "transformer", "--kaggle-model")
    assert "number of a version" in kaggle(*hosted, MODEL.removesuffix("/2"), code=2).err
    kaggle(*hosted, MODEL)
    kaggle(*PUSH)
    kaggle(*PUSH, "--preset", "ensemble")
    attached = [sent.get("modelDataSources") for sent in fake.requests["SaveKernel"]]
    assert attached == [[MODEL], [MODEL], None] and not fake.datasets


@slow
def test_the_kernel_trains_on_the_hosted_encoder(fake, kaggle, tiny_encoder, tmp_path):
    sample = files("quora_han") / "sample"
    fake.competition_files = {n: (sample / n).read_bytes() for n in ("train.csv", "test.csv")}
    fake.executes_kernels = True
    fake.models[MODEL] = shutil.copytree(tiny_encoder, tmp_path / "hosted/bert").parent
    small = [f"--set={pair}" for pair in ("folds=2", "epochs=1", "time_budget=0")]
    kaggle(*PUSH, "--preset", "transformer", "--kaggle-model", MODEL, *small)
    assert f"encoder: {MODEL} at sha256:" in (OUTPUT / "run/train.log").read_text()


def test_a_dry_run_says_what_would_happen_and_neither_calls_nor_writes(fake, kaggle, monkeypatch):
    make_store()
    before = sorted(Path().rglob("*"))
    monkeypatch.setattr(client, "launch", None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    options = ("--preset", "best", "--vectors", "store", "--set", "time_budget=32400")
    out = kaggle(*PUSH, *OTHER, *options, "--dry-run").out
    assert f"uploads   {DATASET}: 0.0 MB from store" in out and f"attaches  {DATASET}" in out
    assert "all-MiniLM-L6-v2 from Hugging Face" in out and "attaches  spooky" in out
    assert "up to 9.0 hours of GPU quota" in out
    assert "no GPU quota" in kaggle("push", "--preset", "tfidf", "--dry-run").out
    assert "needs word vectors" in kaggle("push", *OTHER, "--dry-run", code=2).err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(("budget", "hours"), [(9 * 3600, 9), (0, 12)])
def test_push_and_submit_wait_for_as_long_as_the_kernel_may_run(
    fake, kaggle, monkeypatch, budget, hours
):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 1e6)
    fake.script["GetKernelSessionStatus"] = [RUNNING] * 2
    pushed = kaggle(*PUSH, f"--set=time_budget={budget}", code=1)
    assert f"still running after {(hours + 4) * 3600} s" in pushed.err
    kaggle("push", "--resume")
    fake.script["GetSubmission"] = [404] * 2
    assert f"still pending after {(hours + 3) * 3600} s" in kaggle("submit", code=1).err


def test_an_upload_that_is_never_listed_is_given_up_and_sent_again(fake, kaggle, monkeypatch):
    make_store()
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 1e6)
    fake.script["CreateDataset"] = [{"status": "ok", "ref": "ref", "url": "http://localhost/"}]
    failed = kaggle(*PUSH, "--vectors", "store", code=1)
    assert "not listed after 1800 s" in failed.err and "quota" in failed.err and not fake.sessions
    assert kaggle(*UPLOAD).out == f"{DATASET}\n" and len(fake.requests["CreateDataset"]) == 2


def test_the_contests_metric_becomes_the_default_of_its_folder_and_its_kernel(
    fake, kaggle, tmp_path, capsys
):
    folder = write_task(tmp_path / "task", "multiclass")
    fake.competition_files = {path.name: path.read_bytes() for path in folder.glob("*.csv")}
    fake.rules = {"evaluationMetric": "Multiclass Loss", "isKernelsSubmissionsOnly": True}
    assert "which is metric=log_loss" in kaggle("download", *OTHER).err
    assert fake.requests["GetCompetition"] == [{"competitionName": "spooky"}]

    settings = chosen_settings(Path("input"), "quick", None, ())
    assert settings.metric == "log_loss" and "bayes" in settings.named_members()
    assert chosen_settings(Path("input"), None, None, ("metric=auc",)).metric == "auc"
    run = quora_han.train("input", "run", quora_han.load_settings("tfidf", folds=2))
    assert run.task.metric == "log_loss"
    assert "metric=log_loss" in kaggle("push", "--preset", "tfidf", "--dry-run").out
    other = kaggle("push", "--preset", "tfidf", "--metric", "accuracy", "--dry-run")
    assert "which is log_loss, but metric=accuracy" in other.err
    assert "takes only a kernel's output" in kaggle("submit", "--run", "run", code=2).err

    kaggle(*PUSH, "--preset", "tfidf", "--input", "nowhere")
    assert "metric=log_loss" in kaggle("push", "--dry-run").out
    assert "metric" not in kaggle("push", "--competition", COMPETITION, "--dry-run").out


def test_a_metric_that_is_not_ours_or_not_told_is_asked_for(fake, kaggle):
    fake.rules["evaluationMetric"] = "MAP@{K}"
    assert "MAP@{K}, which is none of our metrics" in kaggle("download", *OTHER).err
    assert chosen_settings(Path("input"), None, None, ()).metric == "auto"
    fake.script["GetCompetition"] = [403]
    assert "pass --metric" in kaggle("download", *OTHER, "--force").err
    fake.rules["evaluationMetric"] = "AUC"
    assert "which is metric=auc" in kaggle("download").err
    assert len(fake.requests["DownloadDataFiles"]) == 2


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("Area Under Receiver Operating Characteristic Curve", "auc"),
        ("Mean Columnwise Root Mean Squared Error", "rmse"),
        ("MCSpearmanR", "spearman"),
        ("QuadraticWeightedKappa", "qwk"),
        ("F-Score (Macro)", "macro_f1"),
        ("Categorization Accuracy", "accuracy"),
        ("Root Mean Squared Logarithmic Error", None),
        ("Jigsaw Bias AUC", None),
    ],
)
def test_only_a_metric_that_is_really_ours_is_taken(name, metric):
    assert ContestRules(name).defaults().get("metric") == metric
