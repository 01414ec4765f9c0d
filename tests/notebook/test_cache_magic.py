"""What a notebook is told about a disk cache that it can't use."""

from compiler.stand_ins import sine_artifact

from magpy_nb.backends.inductor.folders import cache_path, private_folder
from magpy_nb.builds.client import Worker


def test_a_refused_folder_is_said_once_and_left_alone(notebook, monkeypatch):
    monkeypatch.setattr(Worker, "compile", lambda *_: sine_artifact())
    folder = private_folder(cache_path())
    folder.chmod(0o777)
    why = f"others can write to {folder}"
    first, second = (notebook.run("%%magpy --wait\ny = x.sin()").lines[0] for _ in range(2))
    assert f"not kept on disk: {why}" in first and "1 hit" in second and why not in second
    assert notebook.run("%magpy cache").stdout.count(why) == 1
    assert why in notebook.attempt("%magpy cache clear").stderr


def test_an_unknown_word_is_a_usage_error(notebook):
    assert "choose from clear" in notebook.attempt("%magpy cache empty").stderr
