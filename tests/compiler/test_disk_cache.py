"""The disk cache, with a stand-in for Inductor. A new `Compiler` stands for a restarted kernel."""

import dataclasses
import errno
import os
import pickle
import shutil
import stat
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from compiler.comparing import build
from compiler.stand_ins import PATIENCE, sine, sine_artifact

import magpy_nb
from magpy_nb.backends import cache_keys
from magpy_nb.backends.choice import Backend
from magpy_nb.backends.inductor import folders, kernels
from magpy_nb.backends.inductor.folders import cache_path
from magpy_nb.builds import disk_cache
from magpy_nb.builds.client import Worker
from magpy_nb.builds.compiler import Compiler
from magpy_nb.builds.disk_cache import Entry


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    asked = []
    monkeypatch.setattr(Worker, "compile", lambda _, *job: asked.append(job) or sine_artifact())
    return asked


def restart(size=3):
    """A graph's build in a new compiler. Whatever the cache does, it must work."""
    made = build(Compiler(), sine(size), [])
    assert made.cause is None, made.cause.message
    assert made.function(torch.ones(size))[0].equal(torch.ones(size).sin())
    return made


def store(size):
    before = set(cache_path().glob("*"))
    assert not restart(size).is_from_disk
    (path,) = set(cache_path().iterdir()) - before
    return path


def key(graph=None):
    return cache_keys.entry_key(graph or sine(), cache_keys.toolchain())


def test_a_known_graph_is_loaded_and_needs_no_compiler(compiles, monkeypatch, tmp_path):
    store(3)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert restart().is_from_disk and len(compiles) == 1


def test_a_load_is_not_counted_as_a_compile():
    def counts():
        magpy_nb.reset()
        for _ in range(2):
            magpy_nb.compile(lambda x: x.sin(), wait=True)(torch.ones(3))
        stats = magpy_nb.stats()
        (graph,) = stats.to_frame("graphs").itertuples()
        return stats.hits, stats.compiles, graph.state, graph.loads

    assert [counts(), counts()] == [(1, 1, "compiled", 0), (1, 0, "compiled", 1)]


def test_a_load_does_not_wait_for_a_compile(monkeypatch):
    store(3)
    go_on, compiler = threading.Event(), Compiler()
    monkeypatch.setattr(Worker, "compile", lambda *_: (go_on.wait(PATIENCE), sine_artifact())[1])
    slow = compiler.request(sine(4), Backend("inductor"), [], lambda _: None)
    assert build(compiler, sine(3), []).is_from_disk and not slow.is_done
    go_on.set()
    compiler.wait()


CHANGES = {
    "our code": lambda patch: patch.setattr(cache_keys, "OWN_SOURCE", "other"),
    "torch": lambda patch: patch.setattr(torch, "__version__", "9.0"),
    "torch's commit": lambda patch: patch.setattr(torch.version, "git_version", "other"),
    "Python": lambda patch: patch.setattr("sys.version", "3.99"),
    "processor": lambda patch: patch.setattr(cache_keys, "_machine", lambda: ("other",)),
    "compiler": lambda patch: patch.setenv("CXX", "other++"),
    "Inductor's flag": lambda patch: patch.setenv("TORCHINDUCTOR_CPP_MIN_CHUNK_SIZE", "7"),
    "instruction set": lambda patch: patch.setenv("ATEN_CPU_CAPABILITY", "other"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_key_covers(change, monkeypatch):
    before = key()
    CHANGES[change](monkeypatch)
    assert key() != before


def test_the_key_ignores_what_changes_no_code(monkeypatch):
    before = key()
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_PTXAS_PATH", "JPY_PARENT_PID"):
        monkeypatch.setenv(name, "other")
    assert key() == before


def test_the_key_covers_the_graph_and_its_example():
    def dynamic(size):
        graph = sine(size)
        specs = (graph.inputs[0].freed([0]),)
        return dataclasses.replace(graph, inputs=specs, output_specs=specs)

    threads = dataclasses.replace(sine(), settings=(("number of threads", 99),))
    assert dynamic(3).key == dynamic(4).key
    keys = [*map(key, (sine(3), sine(4), dynamic(3), dynamic(4), threads))]
    assert len(set(keys)) == len(keys)


def test_the_key_covers_the_gpu_and_triton(monkeypatch):
    gpu = types.SimpleNamespace(name="GPU", major=8, minor=0, multi_processor_count=108)
    triton = types.SimpleNamespace(__version__="3.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(
        cache_keys, "importlib", types.SimpleNamespace(import_module=lambda _: triton)
    )
    graph = dataclasses.replace(sine(), gpu=torch.device("cuda", 0))
    keys = {key(graph)}
    gpu.minor = 6
    keys.add(key(graph))
    triton.__version__ = "3.1"
    assert len(keys | {key(graph)}) == 3


@pytest.mark.parametrize("edited", ["backends/inductor/passes/norms.py", "ir/graph.py"])
def test_an_edit_of_our_source_is_noticed(edited, tmp_path):
    package, ignored = Path(magpy_nb.__file__).parent, shutil.ignore_patterns("__pycache__")
    for folder in ("backends", "ir"):
        shutil.copytree(package / folder, tmp_path / folder, ignore=ignored)
    before = cache_keys.source_digest(tmp_path)
    (tmp_path / edited).write_text((tmp_path / edited).read_text() + "#")
    assert cache_keys.source_digest(tmp_path) != before


def test_code_from_a_worker_with_other_source_is_not_kept(monkeypatch):
    monkeypatch.setattr(Worker, "compile", lambda *_: sine_artifact(made_with="upgraded"))
    assert "changed" in restart().cache_problem
    assert disk_cache.usage().graphs == 0


class Marker:
    """Unpickling it leaves a mark."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def link(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "changed": lambda path: path.write_bytes(path.read_bytes().replace(b".sin()", b".cos()")),
    "another graph's": lambda path: store(4).replace(path),
    "foreign": lambda path: path.write_bytes(bytes(32) + pickle.dumps(Marker(path.parent / "ran"))),
    "open to others": lambda path: path.chmod(0o666),
    "a link": link,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "unloadable": lambda path: Entry(sine()).write(sine_artifact(library=b"no library")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_costs_one_compile(damage):
    DAMAGE[damage](store(3))
    assert [restart().is_from_disk for _ in range(2)] == [False, True]
    assert not (cache_path() / "ran").exists()


def test_it_is_private_whatever_the_umask():
    before = os.umask(0)
    try:
        path = store(3)
    finally:
        os.umask(before)
    assert [stat.S_IMODE(one.stat().st_mode) for one in (path, path.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o702])
@pytest.mark.parametrize("level", [0, 1, 2])
def test_it_is_refused_if_others_can_write_to_it_or_to_a_parent(level, mode, monkeypatch, tmp_path):
    monkeypatch.setenv("MAGPY_CACHE_DIR", str(tmp_path / "root"))
    monkeypatch.setattr(folders, "_is_own_group", lambda _: False)
    opened = store(3).parents[level]
    opened.chmod(mode)
    made, why = restart(), f"others can write to {opened}"
    assert (made.is_from_disk, made.cache_problem, disk_cache.usage().problem) == (False, why, why)
    with pytest.raises(PermissionError):
        disk_cache.clear()
    restart(4)
    assert len(os.listdir(cache_path())) == 1


def test_a_sticky_parent_is_safe_and_a_sticky_folder_is_not():
    path = store(3)
    path.parents[1].chmod(0o1777)
    assert restart().is_from_disk
    path.parent.chmod(0o1777)
    assert not restart().is_from_disk


@pytest.mark.parametrize(("members", "is_safe"), [([], True), (["me", "you"], False)])
def test_a_group_may_write_if_it_is_only_the_user(members, is_safe, monkeypatch):
    group = types.SimpleNamespace(gr_name="me", gr_mem=members)
    monkeypatch.setattr("grp.getgrgid", lambda _: group)
    monkeypatch.setattr("pwd.getpwuid", lambda _: types.SimpleNamespace(pw_name="me"))
    store(3).parents[1].chmod(0o775)
    assert restart().is_from_disk is is_safe


def test_another_users_folder_is_refused(monkeypatch):
    folder, other = store(3).parent, os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(PermissionError, match="belongs to another user"):
        folders.private_folder(folder)


def test_a_link_is_judged_by_where_it_leads(monkeypatch, tmp_path):
    (tmp_path / "open" / "root").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "open" / "root")
    monkeypatch.setenv("MAGPY_CACHE_DIR", str(tmp_path / "link"))
    store(3)
    (tmp_path / "open").chmod(0o777)
    assert "others can write" in restart().cache_problem


def test_a_file_in_the_folders_place_costs_a_compile(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MAGPY_CACHE_DIR", str(tmp_path / "file"))
    assert "is no folder" in restart().cache_problem


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_write_that_fails_leaves_nothing_and_reading_goes_on(number, monkeypatch):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    path = store(3)
    monkeypatch.setattr(Path, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert restart(4).cache_problem == os.strerror(number)
    assert list(path.parent.iterdir()) == [path] and restart(3).is_from_disk


def test_code_is_built_elsewhere_if_the_temporary_folder_is_full(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(folders, "has_room", lambda folder, _: folder == cache_path())
    assert next(folders.scratch_folders()).parent == cache_path()


def test_a_precompiled_header_that_others_can_replace_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels.inductor_build, "header_folder", lambda: tmp_path / "headers")
    monkeypatch.setattr(kernels, "HEADER_BYTES", 0)
    monkeypatch.setattr(shutil, "which", str)
    assert kernels._may_share_header()
    tmp_path.chmod(0o777)
    assert not kernels._may_share_header()


def test_the_least_recently_used_go_first(monkeypatch):
    paths = {size: store(size) for size in (3, 4, 5)}
    for size, path in paths.items():
        os.utime(path, (size, size))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", disk_cache.usage().size)
    assert restart(3).is_from_disk
    newest = store(6)
    assert set(cache_path().iterdir()) == {paths[3], paths[5], newest}


def test_what_a_killed_kernel_left_goes_after_a_day():
    path = store(3)
    draft, scratch = path.with_suffix(f".{'0' * 16}.draft"), path.with_name("magpy-scratch-0")
    draft.touch(), scratch.mkdir()
    store(4)
    for left in draft, scratch:
        os.utime(left, (0, 0))
    store(5)
    assert not draft.exists() and not scratch.exists()


def test_clear_removes_only_entries():
    path, made = store(3), restart(4)
    others = [path.with_name("notes.graph"), path.parents[1] / path.name]
    for other in others:
        other.touch()
    assert (disk_cache.clear(), disk_cache.usage().graphs) == (2, 0)
    assert all(other.exists() for other in others)
    assert made.function(torch.zeros(4))[0].tolist() == [0] * 4


def test_a_reader_finds_an_entry_whole_while_it_is_written_again():
    entry, artifact = Entry(sine()), sine_artifact(library=bytes(1 << 20))
    entry.write(artifact)
    with ThreadPoolExecutor(2) as pool:
        writes = [pool.submit(entry.write, artifact) for _ in range(40)]
        while not writes[-1].done():
            assert entry.read() == artifact
    assert entry.problem == ""


def test_kernels_share_it_while_they_evict_and_clear(monkeypatch):
    graphs = {size: sine(size) for size in range(2, 8)}
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3 * store(9).stat().st_size)

    def work(clears):
        for size in list(graphs) * 15:
            entry, artifact = Entry(graphs[size]), sine_artifact(version_bumps=(size,))
            entry.write(artifact)
            assert entry.read() in (None, artifact) and entry.problem == ""
            assert disk_cache.usage().problem == ""
            if clears:
                disk_cache.clear()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (False, False, True)))
    assert disk_cache.usage().size <= disk_cache.MAX_BYTES
