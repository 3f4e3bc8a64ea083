"""Starting a new kernel version on Kaggle."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from quora_han.base.errors import InputError, RunError
from quora_han.base.logs import log
from quora_han.kaggle.bundle.metadata import KernelName
from quora_han.kaggle.bundle.project import write_bundle
from quora_han.kaggle.bundle.recipe import Recipe
from quora_han.kaggle.service.client import (
    KaggleError,
    require,
    resolve_owner,
    run_client,
)
from quora_han.kaggle.service.datasets import (
    VECTORS_PREFIX,
    encoder_upload,
    store_upload,
    upload_dataset,
    uploaded_datasets,
)
from quora_han.kaggle.service.kernels import Version
from quora_han.kaggle.service.ledger import record, remember_competition
from quora_han.kaggle.service.polling import with_retries
from quora_han.learners.transformer.encoder import encoder_slug
from quora_han.vectors.store import open_store

VECTORS_NEEDED = (
    "This kernel needs word vectors, and no store has been uploaded. Make one with `quora-han "
    "embed glove` and push with --vectors STORE, or do without them: --preset tfidf."
)


def push_project(
    name: KernelName, recipe: Recipe, store_folders: Sequence[Path], *, smoke: bool, timeout: float
) -> Version:
    """Bundle the project, make sure that Kaggle has its stores and encoders, and push."""
    stores = [store_upload(open_store(folder)) for folder in store_folders]
    if len({store.slug for store in stores}) < len(stores):
        raise InputError("Two of the stores hold vectors of the same name. Attach one of them.")
    encoders = [encoder_upload(*encoder) for encoder in recipe.encoders()]
    if len({encoder.slug for encoder in encoders}) < len(encoders):
        raise InputError("Two encoders have one name. Save one in a folder under another.")
    pushed_recipe = replace(recipe, smoke=smoke)
    name = replace(name, owner=resolve_owner(name.owner))
    usual = usual_datasets(recipe)
    if lacks_vectors(recipe) and not (stores or usual_vectors(recipe)):
        raise InputError(VECTORS_NEEDED)
    write_bundle(Path(), name, recipe, usual)
    remember_competition(recipe.competition)
    log.info("Bundled %s: %s%s", name.ref, recipe, ", as a smoke test" * smoke)
    if stores and recipe.competition.is_quora:
        log.warning(
            "The contest allows no second data source, so a version with attached vectors may not "
            "be eligible for a score. Push without --vectors for the version that you submit."
        )
    datasets = [] if stores else usual_vectors(recipe)
    datasets += [upload_dataset(upload, name.owner, timeout) for upload in (*stores, *encoders)]
    if datasets:
        log.info("Attaching %s", ", ".join(datasets))
    if (now := usual_datasets(recipe)) != usual:
        write_bundle(Path(), name, recipe, now)
    return push_version(name, pushed_recipe, datasets)


def lacks_vectors(recipe: Recipe) -> bool:
    return recipe.uses_vectors() and not recipe.competition.is_quora


def usual_datasets(recipe: Recipe) -> list[str]:
    slugs = {encoder_slug(name) for name, _ in recipe.encoders()}
    uploads = uploaded_datasets() if slugs else []
    encoders = {slug: name for name in uploads if (slug := name.partition("/")[2]) in slugs}
    return [*usual_vectors(recipe), *encoders.values()]


def usual_vectors(recipe: Recipe) -> list[str]:
    """Where the competition brings no vectors: the uploaded GloVe, or else the last upload."""
    uploads = uploaded_datasets() if lacks_vectors(recipe) else []
    uploads = [name for name in uploads if f"/{VECTORS_PREFIX}" in name]
    return [name for name in uploads if name.endswith("-vectors-glove")][-1:] or uploads[-1:]


def push_version(name: KernelName, recipe: Recipe, datasets: Sequence[str]) -> Version:
    page, rules = f"https://www.kaggle.com/code/{name.ref}", recipe.competition.accept_the_rules
    forbidden = f"Check that you are logged in as {name.owner}. {rules}"
    # A private copy keeps smoke settings and attached datasets out of the project's own files.
    with tempfile.TemporaryDirectory() as staging:
        write_bundle(Path(staging), name, recipe, datasets)
        try:
            said = with_retries(
                lambda: run_client("kernels", "push", "-p", staging, if_forbidden=forbidden),
                safe_to_repeat=False,
            )
        except KaggleError as error:
            if not error.outcome_unknown:
                raise
            raise RunError(
                f"{error}\nKaggle may have started the version all the same. If {page} shows a "
                "new one, follow it with `quora-han kaggle push --resume --version N`."
            ) from None
    pushed = require(r"Kernel version (\d+) successfully pushed", said, "The push failed.")
    version = Version(name.owner, name.slug, int(pushed[1]), recipe.competition.slug)
    record("last push", asdict(version))
    record(f"push of {version}", version.competition)
    if rejected := re.search(r"not valid (dataset|competition) sources.*: (.*)", said):
        remedy = rules if rejected[1] == "competition" else "Upload it, then push again."
        raise RunError(
            f"Kaggle started {version} without the {rejected[1]} {rejected[2]}, which it calls "
            f"not valid. Cancel that run at {page} to save GPU time. {remedy}"
        )
    log.info("Pushed %s. Watch it at %s", version, page)
    return version
