"""The resolver, on small libraries that have nothing to do with attention."""

import ctypes
import json
import shutil

import pytest

from infiniops_jax.providers.linked.errors import LinkError, StaleBuildError
from infiniops_jax.providers.linked.metadata import read_metadata
from infiniops_jax.providers.linked.resolver import Target, resolve
from support.libraries import add_distribution, compile_library

YAML = """
distribution: tiny-maths
library: maths/libmaths*.so
runtime:
  distribution: base
  library: libbase.so
operators:
  add: maths::add(int, int)
  halve: maths::halve(double const&)
"""
USES_STRINGS = "#include <string>\nstd::string twice(const std::string& text) { return text + text; }\n"
ADD = "namespace maths { int add(int a, int b) { return a + b; } }\n"
HALVE = "namespace maths { double halve(const double& x) { return x / 2; } }\n"
OLD_ABI = "-D_GLIBCXX_USE_CXX11_ABI=0"


@pytest.fixture(scope="module")
def sound_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    add_distribution(site, "tiny-maths", "1.2")
    add_distribution(site, "base", "7.0")
    compile_library(site / "maths/libmaths.so", USES_STRINGS + ADD + HALVE)
    compile_library(site / "libbase.so", USES_STRINGS)
    return site


@pytest.fixture
def site(sound_site, tmp_path):
    return shutil.copytree(sound_site, tmp_path / "site")


@pytest.fixture
def find(site, tmp_path):
    def call(operators=("add", "halve"), built_for=None, yaml=YAML):
        (tmp_path / "maths.yaml").write_text(yaml)
        return resolve(read_metadata(tmp_path / "maths.yaml"), operators, built_for, [str(site)])

    return call


def test_it_gives_the_symbol_that_the_loader_needs(find):
    found = find(built_for=Target("7.0", 1))
    assert (str(found.library), found.target, found.problems) == ("tiny-maths 1.2", Target("7.0", 1), {})
    assert ctypes.CDLL(str(found.library.path))[found.symbols["add"]](2, 3) == 5


def test_an_editable_install_is_searched_in_its_project(find, site, tmp_path):
    project = tmp_path / "my project"
    shutil.move(site / "maths", project / "maths")
    origin = {"url": project.as_uri(), "dir_info": {"editable": True}}
    (site / "tiny_maths-1.2.dist-info/direct_url.json").write_text(json.dumps(origin))
    assert find().library.path == project / "maths/libmaths.so"


@pytest.mark.parametrize(("folder", "name"), [("tiny_maths-1.2", "tiny-maths"), ("base-7.0", "base")])
def test_not_installed(find, site, folder, name):
    shutil.rmtree(site / f"{folder}.dist-info")
    with pytest.raises(LinkError, match=f"^{name} is not installed$"):
        find()


def test_no_match(find, site):
    (site / "maths/libmaths.so").rename(site / "maths/other.so")
    with pytest.raises(
        LinkError, match=r"tiny-maths 1.2 has no library that matches maths/libmaths\*.so in /"
    ):
        find()


def test_several_matches(find, site):
    shutil.copy(site / "maths/libmaths.so", site / "maths/libmaths2.so")
    with pytest.raises(LinkError, match=r"several libraries that match .*: libmaths.so, libmaths2.so\."):
        find()


@pytest.mark.parametrize("kept", [0, 3, 40, 2000])
def test_a_file_that_is_cut_off(find, site, kept):
    library = site / "maths/libmaths.so"
    library.write_bytes(library.read_bytes()[:kept])
    with pytest.raises(LinkError, match=r"libmaths\.so cannot be read as a shared library"):
        find()


@pytest.mark.parametrize(
    "halve",
    [
        "",
        HALVE.replace("maths", "renamed"),
        HALVE.replace("double halve", '__attribute__((visibility("hidden"))) double halve'),
        "namespace maths { double halve(const double&); double use() { return halve(1); } }",
    ],
    ids=["absent", "in another namespace", "hidden", "only imported"],
)
def test_a_missing_symbol_takes_only_its_operator(find, site, halve):
    compile_library(site / "maths/libmaths.so", ADD + halve)
    found = find()
    assert list(found.symbols) == ["add"]
    assert found.problems == {"halve": "tiny-maths 1.2 does not export maths::halve from libmaths.so"}
    with pytest.raises(LinkError, match="does not export maths::halve"):
        find(["halve"])


def test_a_changed_signature_shows_both(find, site):
    compile_library(site / "maths/libmaths.so", ADD + HALVE.replace("& x", "& x, int"))
    found = find()
    assert list(found.symbols) == ["add"]
    assert found.problems["halve"].endswith(
        "Expected `maths::halve(double const&)`, found `maths::halve(double const&, int)`"
    )


def test_a_new_overload_changes_nothing(find, site):
    before = find().symbols
    compile_library(site / "maths/libmaths.so", ADD + HALVE.replace("& x", "& x, int") + HALVE)
    assert find().symbols == before


def test_only_the_operators_asked_for_are_resolved(find, site):
    compile_library(site / "maths/libmaths.so", ADD)
    found = find(["add"])
    assert (list(found.symbols), found.problems) == (["add"], {})


def test_a_library_with_another_abi_than_its_runtime(find, site):
    compile_library(site / "maths/libmaths.so", USES_STRINGS + ADD + HALVE, OLD_ABI)
    with pytest.raises(LinkError, match=r"tiny-maths 1.2 has the C\+\+ ABI \w+=0, and base 7.0 has \w+=1"):
        find()


def test_another_abi_than_we_were_built_with(find, site):
    compile_library(site / "maths/libmaths.so", USES_STRINGS + ADD + HALVE, OLD_ABI)
    compile_library(site / "libbase.so", USES_STRINGS, OLD_ABI)
    assert find().target == Target("7.0", 0)
    with pytest.raises(StaleBuildError, match=r"built with the C\+\+ ABI \w+=1, and base 7.0 has \w+=0"):
        find(built_for=Target("7.0", 1))


def test_another_runtime_than_we_were_built_with(find):
    with pytest.raises(StaleBuildError, match=r"built with base 6\.9, and base 7\.0 is installed"):
        find(built_for=Target("6.9", 1))


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        (
            "operators:",
            "version: 1\noperators:",
            "the file has the unknown key `version`. Its keys are distr",
        ),
        ("  library: libbase", "  libary: libbase", "`runtime` has the unknown key `libary`"),
        ("library: maths/libmaths*.so\n", "", "the file lacks the key `library`"),
        ("  halve:", "  add:", "the key `add` is repeated"),
        ("maths/lib", "../lib", "`library` must stay inside its distribution's folder"),
        ("tiny-maths", "[a, b]", "`distribution` must be text"),
        ("(int, int)", "", "`add` must be a signature with its parameters"),
        (YAML, "", "the file must be a mapping"),
        (YAML, "a: [", "while parsing"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_metadata(find, old, new, text):
    with pytest.raises(LinkError, match=f"^maths.yaml: {text}"):
        find(yaml=YAML.replace(old, new))
