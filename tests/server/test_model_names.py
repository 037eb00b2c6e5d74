"""`--models-dir` on the folders that other tools fill."""

from support.files import DATA

from ggtool.recipe.schema import Settings
from ggtool.server.pool.folder import Folder


def folder_with(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"GGUF")
    return Folder(Settings(models_dir=str(root)), {})


def paths_by_name(folder):
    return {model.name: model.read_launch().settings.model for model in folder.models()}


def test_lm_studios_folders_are_listed(tmp_path):
    folder = folder_with(tmp_path, "me/a/a-Q8_0.gguf", "me/a/mmproj-a.gguf", "me/b/one.gguf", "me/b/two.gguf")
    (tmp_path / "me/a/a-DFlash2.gguf").write_bytes((DATA / "dflash2-tiny.gguf").read_bytes())
    assert list(paths_by_name(folder)) == ["me/a", "me/b/one", "me/b/two"]
    assert folder.find("me/a").read_launch().settings.mmproj == str(tmp_path / "me/a/mmproj-a.gguf")


def test_the_hubs_cache_is_listed_with_the_files_of_main(tmp_path):
    names = [f"hub/models--me--a-b/snapshots/{commit}/Q8/a.gguf" for commit in ("1", "2", "3")]
    folder = folder_with(tmp_path, *names, "hub/models--me--a-b/refs/main", "hub/models--me--none/blobs/1")
    (tmp_path / "hub/models--me--a-b/refs/main").write_text("2", "ascii")
    assert paths_by_name(folder) == paths_by_name(folder_with(tmp_path / "hub")) == {"me/a-b": str(tmp_path / names[1])}


def test_names_may_have_any_space_and_accents_in_either_form(tmp_path):
    folder = folder_with(tmp_path, "a\u00a0b.gguf", "a\u3000b.gguf", "mode\u0300le.gguf")
    assert list(paths_by_name(folder)) == ["a\u00a0b", "a\u3000b", "mod\u00e8le"]
    assert folder.find("mod\u00e8le") is folder.find("mode\u0300le")
