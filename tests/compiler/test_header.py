"""The precompiled header outlives its worker, which may be killed while it writes one."""

import pytest

from magpy_nb.torch_compat import inductor, inductor_build
from magpy_nb.torch_compat.lookup import load, torch_module


class Builder:
    def __init__(self, path):
        self.path, self.builds, self.is_killed = path, 0, False

    def get_target_file_path(self):
        return str(self.path)

    def build(self):
        self.builds += 1
        self.path.write_text("the first half")
        if self.is_killed:
            raise SystemExit
        self.path.write_text("all of it")

    def build_if_missing(self):
        stock = load("_inductor.codecache", "_worker_compile_cpp")
        inductor_build._with_whole_headers(stock)(f"{self.path}.lock", (self,))


@pytest.mark.parametrize("was_cleaned_up", [False, True])
def test_a_header_that_was_cut_short_is_built_again_once(tmp_path, was_cleaned_up):
    builder = Builder(tmp_path / "prefix.h.gch")
    if was_cleaned_up:
        builder.build_if_missing()
        builder.path.unlink()
    builder.builds, builder.is_killed = 0, True
    with pytest.raises(SystemExit):
        builder.build_if_missing()
    builder.is_killed = False
    for _ in range(3):
        builder.build_if_missing()
    assert builder.builds == 2 and builder.path.read_text() == "all of it"


def test_a_library_is_built_as_inductor_builds_it(tmp_path):
    builder = Builder(tmp_path / "kernel.so")
    for _ in range(2):
        builder.build_if_missing()
    assert builder.builds == 1 and not list(tmp_path.glob("*.whole"))


def test_a_build_gets_whole_headers_and_no_surveys(monkeypatch):
    codecache, found = torch_module("_inductor.codecache"), []
    stock = codecache._worker_compile_cpp

    def look(source, **options):
        found.append(codecache._worker_compile_cpp is not stock)
        found.append(load("_inductor.cpu_vec_isa", "VecISA.check_build")(None, "") is False)
        found.append(codecache.CacheBase.get_system() == {"hash": "magpy_nb"})
        return lambda: codecache

    monkeypatch.setattr(codecache.CppPythonBindingsCodeCache, "load_async", look)
    with inductor.configured({"cpp.vec_isa_ok": True}):
        inductor_build.build_extension("")
    assert found == [True] * 3
