"""Packages in an image that has changed, and in a Python that is running already."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from eglab.layers import distribution
from eglab.paths import NEWEST_IPYTHON, OLDEST_IPYTHON, REPO

from eg_proxies.in_kernel.files import packages

from .pods import conda, described, write

SITE = f"conda/lib/python{packages.PYTHON}/site-packages"


def pip(name, version, *modules):
    files = distribution(name, version, dict.fromkeys(modules, version))
    return {f"{SITE}/{path}": text for path, text in files.items()}


def test_pips_package_replaces_the_new_images_version_by_its_record(pod):
    mine, other = pip("my_demo", "2", "demo/__init__.py"), pip("other", "1", "other.py", "shared/other.py")
    write((first := pod()).root, mine)
    theirs = pip("My.Demo", "3", "demo/__init__.py", "demo/later/__init__.py", "shared/demo.py")
    woken = pod(theirs | other | {f"{SITE}/demo/later/__pycache__/x.pyc": ""})
    woken.restore(first.save(), is_same_image=False)
    assert (woken.texts(), woken.lost, woken.files.has_packages) == (mine | other, {}, True)
    assert not [name for name in described(woken.root) if "later" in name or "My.Demo" in name]


def test_a_record_cannot_remove_anything_in_a_volume(pod):
    write((first := pod()).root, pip("demo", "2"))
    woken = pod(pip("demo", "3", "../../../../home/x", "link/y") | {"home/y": ""}, mounts=["/home"])
    shutil.rmtree(woken.root / SITE / "link")
    (woken.root / SITE / "link").symlink_to(woken.root / "home")
    assert {"home/x", "home/y"} <= set(woken.restore(first.save(), is_same_image=False).texts())


def test_a_version_that_has_no_record_stays_and_the_saved_one_is_named(pod):
    write((first := pod()).root, pip("demo", "2", "demo/__init__.py", "demo/more.py"))
    write(first.root, plugin := pip("plugin", "1", "demo/plugin.py"))
    theirs = {f"{SITE}/demo-3.egg-info/PKG-INFO": "", f"{SITE}/demo/__init__.py": "3"}
    woken = pod(theirs).restore(first.save(), is_same_image=False)
    assert (woken.texts(), list(woken.lost)) == (theirs | plugin, ["package demo"])


def test_packages_for_another_python_are_named_and_the_work_is_kept(pod, monkeypatch):
    write((first := pod()).root, pip("demo", "2", "demo/__init__.py", "../../../bin/demo") | {"work/notes": ""})
    saved, old = first.save(), packages.PYTHON
    monkeypatch.setattr(packages, "PYTHON", "4.0")
    woken = pod({"conda/bin/demo": "theirs"}).restore(saved, is_same_image=False)
    assert woken.texts() == {"conda/bin/demo": "theirs", "work/notes": ""}
    assert woken.lost == {"package demo": f"it was installed for Python {old}, and the image now has 4.0"}


def test_an_environment_with_its_own_python_does_not_need_the_images(pod, monkeypatch):
    mine = conda("python", "3", {f"bin/python{packages.PYTHON}": ""}) | pip("demo", "2", "demo/__init__.py")
    write((first := pod()).root, mine)
    saved = first.save()
    monkeypatch.setattr(packages, "PYTHON", "4.0")
    assert pod().restore(saved, is_same_image=False).texts() == mine


@pytest.mark.parametrize("clashes", [False, True])
def test_condas_packages_are_restored_all_or_none(pod, clashes):
    mine = conda("tool", "1", {"bin/tool": ""}) | conda("lib-ssl", "1", {"lib/ssl.so": "1"})
    write((first := pod()).root, mine)
    theirs = conda("lib-ssl", "3", {"lib/ssl.so": "3"}) if clashes else conda("zlib", "1", {"lib/z.so": ""})
    woken = pod(theirs).restore(first.save(), is_same_image=False)
    assert woken.texts() == theirs | ({} if clashes else mine)
    assert sorted(woken.lost) == (["package lib-ssl", "package tool"] if clashes else [])


def test_another_image_loses_nothing_and_the_user_hears_of_it(pod):
    image = {"home/sample": "", "home/docs/x": ""}
    first = pod(image)
    shutil.rmtree(first.root / "home")
    write(first.root, {"home/docs": "a file now"})
    woken = pod(image).restore(first.save(), is_same_image=False)
    assert (woken.texts(), list(woken.lost)) == (image, ["/home/docs"])
    assert [each.endswith("It has sample.") for each in woken.files.remarks()] == [True]


# It stands in for the package's root, which imports what only the gateway has.
IN_A_KERNEL = """import os, sys, types
root, repo = sys.argv[1:]
sys.dont_write_bytecode = True
sys.modules['eg_proxies'] = types.ModuleType('eg_proxies'); sys.modules['eg_proxies'].__path__ = [repo + '/eg_proxies']
from eg_proxies.in_kernel.files import imports, open_files, packages, saving, unpacking
from eg_proxies.in_kernel.home import use_own_packages
from eg_proxies.in_kernel.reasons import Losses
import site
site.ENABLE_USER_SITE, site.USER_BASE, site.USER_SITE = True, root, root + '/user/site-packages'
use_own_packages(types.SimpleNamespace(meta={}))
sys.path.append(root + '/site-packages')
import upgraded.old, hidden, removed, same, traitlets, threading
os.mkdir(root + '/start'); os.chdir(root + '/start'); os.rmdir(root + '/start')
written = {'site-packages/upgraded/__init__.py': 'V = 2', 'user/site-packages/hidden.py': 'V = 2',
           'site-packages/traitlets.py': 'V = 2', 'user/site-packages/editable.pth': root + '/src', 'src/mine.py': ''}
for path, text in written.items():
    os.makedirs(os.path.dirname(f'{root}/{path}'), exist_ok=True)
    with open(f'{root}/{path}', 'w') as file: file.write(text)
assert os.get_exec_path()[0] == root + '/bin'
os.remove(removed.__file__)
paths = [f'{root}/{each}' for each in written] + [os.path.realpath(threading.__file__)]  # as if conda had renewed it
imports.refresh_imports(set(map(os.fsencode, paths)), {os.fsencode(removed.__file__)}, losses := Losses())
import upgraded, hidden, mine
print(upgraded.V, hidden.V, [name for name in ('upgraded.old', 'removed', 'same', 'threading') if name in sys.modules])
print(*sorted(name for name, why in losses.summary()['left_out']), sep=', ')"""


@pytest.mark.parametrize("python", [sys.executable, OLDEST_IPYTHON / "bin/python", NEWEST_IPYTHON / "bin/python"])
def test_the_next_import_loads_the_restored_version(tmp_path, python):
    modules = ["upgraded/__init__", "upgraded/old", "hidden", "removed", "same", "traitlets"]
    write(tmp_path, {f"site-packages/{each}.py": "V = 1" for each in modules})
    command = [Path(python), "-S", "-c", IN_A_KERNEL, tmp_path, REPO]
    assert (
        subprocess.check_output(command, text=True, cwd="/")
        == "2 2 ['same', 'threading']\npackage python, package traitlets\n"
    )
