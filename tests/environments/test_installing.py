import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from difftest import registry
from difftest.case import Setup
from difftest.environments import available, cache_dir, catalogue, devices, find, store
from difftest.errors import CouldNotTest

GADGET = Setup(name="gadget", engine="gadget", version="1.0")


def gadget(**keys):
    return Setup(name="gadget", engine="gadget", **keys)


def install(setup=GADGET, progress=lambda _: None):
    return find(setup, consent=lambda _: True, progress=progress).python


def never_asked(question):
    pytest.fail(f"asked: {question}")


def contents(python):
    return {path.stem for path in python.parent.parent.glob("lib/*/site-packages/*.dist-info")}


def printed(python):
    return subprocess.check_output([python, "-Ic", "import gadget"], text=True).strip()


@pytest.fixture
def server(index):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=index.folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(host=f"127.0.0.1:{http.server_port}", requests=requests)
        http.shutdown()


def test_installs_once_with_byte_code():
    questions, steps = [], []
    assert not available(GADGET)
    found = find(GADGET, consent=lambda question: not questions.append(question), progress=steps.append)
    assert contents(found.python) == {"gadget-1.0"}
    assert list(found.python.parent.parent.glob("lib/*/site-packages/gadget/__pycache__/*.pyc"))
    assert "gadget 1.0" in questions[0] and str(cache_dir()) in questions[0]
    assert any("Resolved 1 package" in step for step in steps)
    assert available(GADGET)
    assert find(GADGET, consent=never_asked, progress=never_asked) == found


def test_without_consent_nothing_is_written():
    with pytest.raises(CouldNotTest, match=r"difftest engines install gadget==1\.0"):
        find(GADGET, consent=lambda _: False, progress=never_asked)
    assert not cache_dir().exists()


def test_too_little_disk_is_found_before_asking(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2_500_000_000))
    with pytest.raises(CouldNotTest, match=r"needs about \d+ GB.* 2\.5 GB free.*DIFFTEST_CACHE_DIR"):
        find(Setup(name="vllm", engine="vllm", version="0.35.0"), consent=never_asked, progress=never_asked)


def test_an_unwritable_cache_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DIFFTEST_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(CouldNotTest, match="Set DIFFTEST_CACHE_DIR"):
        install()


def test_a_failure_gives_the_reason_and_the_log_and_leaves_nothing(index):
    index.publish("gadget", "2.0", ["absent>=7"])
    with pytest.raises(CouldNotTest, match="absent>=7") as failure:
        install(gadget(version="2.0"))
    [log] = (cache_dir() / "logs").iterdir()
    assert str(log) in str(failure.value)
    assert "absent>=7" in log.read_text()
    assert store.stored() == []


def test_packages_that_lack_the_engine_fail_the_install(index):
    index.publish("other", "1.0")
    with pytest.raises(CouldNotTest, match="did not provide gadget"):
        install(gadget(packages=["other"]))
    assert store.stored() == []


def test_a_killed_install_is_done_again():
    script = (
        "import os; from difftest.case import Setup; from difftest.environments import find\n"
        "find(Setup(name='gadget', engine='gadget', version='1.0'), consent=lambda _: True,\n"
        "     progress=lambda step: 'compiling' in step and os.killpg(0, 9))"
    )
    assert subprocess.run([sys.executable, "-c", script], start_new_session=True).returncode == -signal.SIGKILL
    [remains] = cache_dir().glob("environments/*/*/bin/python")
    assert contents(remains) == {"gadget-1.0"}
    assert not available(GADGET)
    with pytest.raises(CouldNotTest, match="not installed"):
        find(GADGET, consent=lambda _: False, progress=never_asked)
    assert contents(install()) == {"gadget-1.0"}
    assert not remains.exists()


def test_an_interrupted_install_leaves_nothing():
    def interrupt(step):
        if "Resolved" in step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        install(progress=interrupt)
    assert store.stored() == []


def test_an_environment_whose_python_is_gone_is_installed_again():
    install().unlink()
    assert not available(GADGET)
    assert install().exists()


def during_an_install(action):
    """Pause an install until `action` reports a wait. Return the interpreter, and `action`'s result and steps."""
    steps, waiting, started = [], threading.Event(), []

    def other_progress(step):
        steps.append(step)
        waiting.set()

    def pause(step):
        if "Resolved" in step:
            started.append(pool.submit(action, other_progress))
            assert waiting.wait(120)

    with ThreadPoolExecutor() as pool:
        return install(progress=pause), started[0].result(), steps


def test_a_concurrent_install_waits_and_takes_the_result():
    first, second, steps = during_an_install(lambda progress: install(progress=progress))
    assert first == second
    assert [step.split()[0] for step in steps] == ["Waiting"]


def test_removal_waits_for_an_install():
    python, _, steps = during_an_install(lambda progress: store.remove(store.stored()[0].name, progress))
    assert steps[0].startswith("Waiting")
    assert not python.exists()


def test_offline_asks_no_server(server, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{server.host}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(CouldNotTest, match="HF_HUB_OFFLINE"):
        install()
    assert server.requests == []
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    install()
    assert "/gadget/" in server.requests


def test_offline_installs_a_local_wheel(index, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert contents(install(gadget(packages=[str(index.wheel(tmp_path, "gadget", "3.0"))]))) == {"gadget-3.0"}


def test_the_index_comes_from_pip_conf_and_its_password_stays_private(server, tmp_path, monkeypatch):
    conf = tmp_path / "pip.conf"
    conf.write_text(f"[install]\nindex_url = http://me:s3cret@{server.host}\nextra-index-url =\nfind-links = /gone\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(conf))
    monkeypatch.delenv("PIP_INDEX_URL")
    assert contents(install()) == {"gadget-1.0"}
    with pytest.raises(CouldNotTest) as failure:
        install(gadget(packages=[f"gadget @ http://me:s3cret@{server.host}/gadget-9.0-py3-none-any.whl"]))
    assert "404" in str(failure.value)
    assert "s3cret" not in str(failure.value) + "".join(log.read_text() for log in cache_dir().glob("logs/*"))


def test_pips_no_index_and_find_links(server, index, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{server.host}")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", "gadget")
    monkeypatch.chdir(index.folder)
    assert contents(install()) == {"gadget-1.0"}
    assert server.requests == []


def test_uvs_own_index_wins_over_pips(index, tmp_path, monkeypatch):
    (tmp_path / "config" / "uv").mkdir(parents=True)
    (tmp_path / "config" / "uv" / "uv.toml").write_text(f'index-url = "{index.folder.as_uri()}"')
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "config").as_uri())
    assert contents(install()) == {"gadget-1.0"}


@pytest.mark.parametrize(("file", "header"), [("uv.toml", ""), ("pyproject.toml", "[tool.uv]\n")])
def test_a_project_around_the_cache_and_the_current_folder_is_ignored(file, header, tmp_path, monkeypatch):
    (tmp_path / file).write_text(f'{header}constraint-dependencies = ["gadget==5"]\nrequired-version = "==0.0.1"\n')
    (tmp_path / ".python-version").write_text("3.8")
    (tmp_path / "limits.txt").write_text("gadget==5")
    monkeypatch.setenv("UV_CONSTRAINT", str(tmp_path / "limits.txt"))
    monkeypatch.chdir(tmp_path)
    assert contents(install()) == {"gadget-1.0"}


def test_a_rebuilt_wheel_is_a_new_environment(index, tmp_path):
    wheel = index.wheel(tmp_path / "my builds", "gadget", "1.0", source="print('old')")
    setup, written = gadget(packages=[str(wheel)]), wheel.stat()
    assert printed(install(setup)) == "old"
    index.wheel(wheel.parent, "gadget", "1.0", source="print('new')")
    os.utime(wheel, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert not available(setup)
    assert printed(install(setup)) == "new"


BACKEND = """
import os, shutil
def build_wheel(wheel_directory, *_, **__):
    os.makedirs("build", exist_ok=True)
    open("build/stamp", "ab").write(os.urandom(8))
    return os.path.basename(shutil.copy("source/gadget-1.0-py3-none-any.whl", wheel_directory))
"""


def test_an_edited_folder_is_built_again_but_its_build_output_is_ignored(index, tmp_path):
    project = tmp_path / "project"
    index.wheel(project / "source", "gadget", "1.0", source="print('old')")
    (project / "backend.py").write_text(BACKEND)
    (project / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    setup = gadget(packages=[str(project)])
    assert printed(install(setup)) == "old"
    assert available(setup)
    index.wheel(project / "source", "gadget", "1.0", source="print('new')")
    assert printed(install(setup)) == "new"


@pytest.fixture
def catalogued(index, monkeypatch):
    """A package with a default version, a companion, a GPU kernel and pins; the index has newer releases of each."""
    index.publish("gadget", "2.0", ["maths", "text", "kernel"])
    index.publish("gadget", "3.0", ["maths>=2", "text", "kernel"])
    index.publish("addon", "1.0", ["maths>=2"])
    index.publish("kernel", "1.0")
    index.publish("words", "1.0")
    for name in ("maths", "text"):
        index.publish(name, "1.0")
        index.publish(name, "2.0")
    monkeypatch.setitem(
        registry.ENGINES, "gadget", registry.EngineSpec("gadget", "", "2.0", ("words",), ("kernel",), (1, 1))
    )
    monkeypatch.setattr(catalogue, "pins", lambda _, gpu: ("gadget==2.0", "maths==1.0", "text==1.0"))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "gadget-2.0 maths-1.0"),
        ({"version": "3.0"}, "gadget-3.0 maths-2.0"),
        ({"packages": ["gadget==3.0"]}, "gadget-3.0 maths-2.0"),
        ({"packages": ["maths==2.0"]}, "gadget-2.0 maths-2.0"),
        ({"packages": ["addon"]}, "gadget-2.0 maths-2.0 addon-1.0"),
        ({"packages": ["Kernel"]}, "gadget-2.0 maths-1.0 kernel-1.0"),
    ],
)
def test_pins_move_only_as_far_as_the_request_needs(catalogued, keys, expected):
    assert contents(install(gadget(**keys))) == {*expected.split(), "text-1.0", "words-1.0"}


def test_a_conflict_never_changes_the_engines_version(catalogued, index):
    index.publish("maths", "0.5")
    index.publish("gadget", "2.0", ["maths>=1"])
    with pytest.raises(CouldNotTest, match="maths"):
        install(gadget(packages=["maths==0.5"]))


def test_with_a_gpu_the_engine_is_installed_with_its_kernels(catalogued, monkeypatch):
    install(gadget())
    monkeypatch.setattr(devices, "gpu_count", lambda _: 1)
    assert contents(install(gadget())) == {"gadget-2.0", "maths-1.0", "text-1.0", "kernel-1.0", "words-1.0"}


def test_a_kernel_without_a_pin_may_be_a_prerelease_and_move_a_pin(catalogued, index, monkeypatch):
    index.publish("kernel", "2.0rc1", ["maths>=2"])
    monkeypatch.setattr(devices, "gpu_count", lambda _: 1)
    monkeypatch.setattr(catalogue, "NEEDS_PRERELEASES", ("gadget",))
    monkeypatch.setattr(catalogue, "pins", lambda _, gpu: ("gadget==2.0", "text==1.0", "words==1.0"))
    assert "kernel-2.0rc1" in contents(install(gadget()))
    index.publish("words", "2.0")
    index.publish("kernel", "2.0rc2", ["text>=2"])
    monkeypatch.setattr(catalogue, "pins", lambda _, gpu: ("gadget==2.0", "maths==1.0", "text==1.0", "words==1.0"))
    index.publish("gadget", "2.0", ["maths", "text", "kernel==2.0rc2"])
    shutil.rmtree(os.environ["UV_CACHE_DIR"])
    assert contents(install(gadget())) == {"gadget-2.0", "maths-1.0", "text-2.0", "kernel-2.0rc2", "words-1.0"}


def test_a_gpu_install_that_the_index_cannot_serve_points_to_the_docker_image(index, monkeypatch):
    index.publish("sglang", "1.0.1", ["kernel==0.3.0"])
    index.publish("num2words", "1.0")
    monkeypatch.setattr(devices, "gpu_count", lambda _: 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**12))
    with pytest.raises(CouldNotTest, match=r"(?s)kernel.*lmsysorg/sglang.*docs/docker\.md"):
        install(Setup(name="sglang", engine="sglang"))
    assert "--prerelease=allow" in next(cache_dir().glob("logs/*")).read_text()
