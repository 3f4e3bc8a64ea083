"""What `kaggle push` would send, attach and spend. It contacts nothing, and writes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from quora_han.data.vector_store import open_store
from quora_han.kaggle.bundle import build_script
from quora_han.kaggle.datasets import Upload, encoder_upload, store_upload
from quora_han.kaggle.metadata import PLACEHOLDER_OWNER, SOURCE_KEYS, KernelName
from quora_han.kaggle.project import UPLOAD_KEY, next_metadata, package_source, recall
from quora_han.kaggle.push import KAGGLE_SESSION_SECONDS, check_has_vectors, usual_vectors
from quora_han.kaggle.recipe import Recipe
from quora_han.models.encoders import encoder_slug, local_folder


def describe_push(
    name: KernelName, recipe: Recipe, store_folders: Sequence[Path], *, smoke: bool
) -> str:
    """A line for each part of the push. A fault that can be found here is raised, as in a push."""
    stores = [store_upload(open_store(folder)) for folder in store_folders]
    check_has_vectors(recipe, stores)
    uploads = {f"{name.owner}/{store.slug}": describe_upload(store, name) for store in stores}
    uploads.update(encoder_uploads(recipe, name))
    datasets = [*([] if stores else usual_vectors(recipe)), *uploads]
    metadata = next_metadata(name, recipe, datasets)

    if recipe.starter:
        code = recipe.code_file.read_bytes()
    else:
        code = build_script(package_source(), replace(recipe, smoke=smoke)).encode()
    under_login = " (the owner is your Kaggle login)" if name.owner == PLACEHOLDER_OWNER else ""
    image = metadata.get("docker_image") or "Kaggle's own choice"
    lines = [
        ("kernel", f"a new private version of {name.ref}{under_login}"),
        ("code", f"{recipe.code_file}, {len(code):,} bytes"),
        ("trains", f"{recipe}{', as a smoke test' if smoke else ''}"),
        ("machine", f"{metadata.get('machine_shape', 'no GPU')}, without internet"),
        ("image", image),
        *(("uploads", f"{dataset}: {how}") for dataset, how in uploads.items()),
        *(("attaches", source) for key in SOURCE_KEYS for source in metadata.get(key, [])),
        ("spends", f"{describe_cost(recipe, smoke)}, and no submission"),
    ]
    table = [f"{label:<10}{text}" for label, text in lines]
    return "\n".join([*table, "This was a dry run. Nothing was sent or written."])


def encoder_uploads(recipe: Recipe, name: KernelName) -> Iterator[tuple[str, str]]:
    """Each encoder's dataset, and what would go up for it. One on the hub is not looked up."""
    for encoder, revision in recipe.uploaded_encoders():
        dataset = f"{name.owner}/{encoder_slug(encoder)}"
        if local_folder(encoder):
            yield dataset, describe_upload(encoder_upload(encoder, revision), name)
        else:
            yield dataset, f"{encoder} from Hugging Face, unless Kaggle has this revision already"


def describe_upload(upload: Upload, name: KernelName) -> str:
    """An upload's size, and whether the ledger shows that it went up before."""
    megabytes = sum(path.stat().st_size for path in upload.files.values()) / 1e6
    last = recall(f"{UPLOAD_KEY}{name.owner}/{upload.slug}")
    is_unchanged = last and last["content"] == upload.fingerprint
    condition = ", only if Kaggle no longer has the last upload" if is_unchanged else ""
    return f"{megabytes:,.1f} MB from {upload.folder}{condition}"


def describe_cost(recipe: Recipe, smoke: bool) -> str:
    """How much of the account's weekly GPU quota the version may take."""
    if not recipe.uses_gpu():
        return "no GPU quota"
    if smoke:
        return "some minutes of GPU quota"
    return f"up to {(recipe.time_budget() or KAGGLE_SESSION_SECONDS) / 3600:.1f} hours of GPU quota"
