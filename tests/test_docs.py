"""Run the examples in the manual and the docstrings, and check the manual's links and signatures."""

import doctest
import importlib
import inspect
import operator
import pkgutil
import re
import shlex
import tomllib
from annotationlib import Format
from pathlib import Path

import numpy as np
import pytest

import mesoloop as ml

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
EXAMPLES = ROOT / "examples"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])

# These replacements reduce the run time of each tutorial to seconds.
STUDY_REPLACEMENTS = {
    'grade = "L64"': 'grade = "L64"\nbox = 7\nconcentration = 15\nduration = 30\nroute = "counting"',
    "trials = 20": "trials = 4",
    "trials = 26\ninitial_trials = 21\nconfirmations = 6": "trials = 4\ninitial_trials = 3\nconfirmations = 1",
    "precision = 0.1\n": "",
    "duration = 1600": "duration = 30\nbox = 6",
    "trials = 60": "trials = 5",
    "confirmations = 4": "confirmations = 1",
    "precision = 0.06": "precision = 0.9",
    "high = 30, log": "high = 11, log",
    "high = 0.6 }": "high = 0.4 }",
    "high = 100 }": "high = 40 }",
    "test_points = 27": "test_points = 1",
    "volume_fraction = 0.3": "volume_fraction = 0.3\nduration = 500",
}


def read_code_blocks(page_name):
    """Return the (language, code) pairs of a page's fenced code blocks."""
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / f"{page_name}.md").read_text("utf-8"), re.DOTALL)


def read_examples(page_name, language):
    return [code for block_language, code in read_code_blocks(page_name) if block_language == language]


def write_reduced_example(path, code):
    for original, replacement in STUDY_REPLACEMENTS.items():
        code = code.replace(original, replacement)
    path.parent.mkdir(exist_ok=True)
    path.write_text(code, "utf-8")


def read_documented_signatures():
    """Return the argument lists in the first column of the API index, by name."""
    cells = re.findall(r"^\| (`.*?) \|", (DOCS / "api.md").read_text("utf-8"), re.MULTILINE)
    return dict(re.findall(r"`([\w.]+)(?:\((.*?)\))?`", " ".join(cells)))


def format_parameters(function):
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    return ", ".join(
        str(parameter.replace(annotation=parameter.empty)) for parameter in parameters if parameter.name != "self"
    )


def read_heading_anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall("^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(read_examples("python", "python")), namespace)
    assert len(namespace["table"]) == 14
    assert namespace["area"].error == pytest.approx(2 * 1.437 * 0.091)
    assert (tmp_path / "report.html").read_text("utf-8") == namespace["report"].html


@pytest.mark.parametrize(
    ("page_name", "expected_patterns"),
    [
        ("index", ["The closest match to"]),
        ("tutorials/micelles", [r"cmc, rg, aggregation\b.* at a_AW = \d", "This is from 4 trials", "Wrote 4 trials"]),
        ("tutorials/sequences", ["This is from 5 trials", "0 of 5 trials done"]),
        ("tutorials/bridging", ["The surrogates predict test points", "storage_modulus"]),
        (
            "tutorials/your-own",
            [r"bond = 1\.2", r"repulsion = 2(4\.[89]|5\.[01])", "Wrote 3 designs", "solvent = water"],
        ),
        ("extending", [r"end_to_end +4\.\d+ ± 0\.0", "The closest match to end_to_end", "This is from 6 trials"]),
    ],
)
def test_page_commands_print_expected_output(cli, tmp_path, page_name, expected_patterns):
    """Save each block whose first line is a comment with a file name, and run the `mesoloop` commands in order."""
    output = ""
    for language, code in read_code_blocks(page_name):
        if language == "sh":
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program == "mesoloop":
                    output += cli(*arguments).stdout
        elif file_name_match := re.match(r"# (\S+)\n", code):
            write_reduced_example(tmp_path / file_name_match[1], code)
    missing_patterns = [pattern for pattern in expected_patterns if not re.search(pattern, output)]
    assert missing_patterns == [], output


@pytest.mark.parametrize(
    ("page_name", "example_name"),
    [
        ("studies", "l64"),
        ("tutorials/micelles", "l64"),
        ("tutorials/sequences", "surfactant"),
        ("tutorials/bridging", "telechelic"),
    ],
)
def test_documented_study_equals_example_file(page_name, example_name):
    documented_study = tomllib.loads(read_examples(page_name, "toml")[0])
    assert documented_study == tomllib.loads((EXAMPLES / f"{example_name}.toml").read_text("utf-8"))


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.toml")), ids=lambda path: path.stem)
def test_example_study_proposes_distinct_valid_designs(path, monkeypatch):
    # The network example needs the results of the telechelic example, which has not been run.
    monkeypatch.setattr("mesoloop.models.network.model.ColloidNetwork.check", lambda self: None)
    study = ml.read_study(path)
    first_design, second_design = study.create_strategy().propose(study.space, [], 2, np.random.default_rng(0))
    assert first_design != second_design
    for design in first_design, second_design:
        assert list(design) == list(tomllib.loads(path.read_text("utf-8"))["design"])
        assert study.space.contains(design)


def test_variables_page_defines_one_space_in_both_forms(write_files):
    namespace = {}
    exec(*read_examples("variables", "python"), namespace)
    study = ml.read_study(write_files({"study.toml": read_examples("variables", "toml")[0]}))
    python_points, study_points = (
        space.sample(5, np.random.default_rng(0)) for space in (namespace["space"], study.space)
    )
    np.testing.assert_array_equal(python_points, study_points)


def test_goals_page_finds_a_feasible_front(write_files):
    namespace = {}
    exec(*read_examples("goals", "python"), namespace)
    study = ml.read_study(write_files({"study.toml": read_examples("goals", "toml")[0]}))
    assert study.goal.required_outputs == namespace["campaign"].goal.required_outputs
    diameters = [0.3 + 0.06 * sum(member.design.values()) for member in namespace["fit"].front]
    assert len(diameters) > 3
    assert max(diameters) <= 1


def test_cluster_profiles_give_documented_schedulers(tmp_path):
    study_text = (EXAMPLES / "l64.toml").read_text("utf-8")
    schedulers = []
    for profile in read_examples("clusters", "toml"):
        (tmp_path / "study.toml").write_text(study_text + profile.removeprefix("[run]"), "utf-8")
        schedulers.append(ml.read_study(tmp_path).run.scheduler)
    assert schedulers == [
        "tcp://127.0.0.1:8786",
        ml.Slurm(jobs=4, cores=32, memory="64GB", walltime="04:00:00", queue="standard", interface="ib0"),
    ]


def test_command_model_example_is_valid(write_files):
    """LAMMPS is not needed to read the study."""
    [model_table] = read_examples("your-own", "toml")
    directory = write_files({"study.toml": model_table, "job/in.micelles": "run 0\n"})
    settings = tomllib.loads(model_table)["model"]
    model = ml.make_model(settings.pop("name"), **settings | {"template": str(directory / "job")})
    assert list(model.measure) == ["pressure", "aggregation"]


def test_api_index_lists_every_public_name():
    top_level_names = [name for name in read_documented_signatures() if "." not in name]
    assert sorted(top_level_names) == sorted(ml.__all__)


def test_api_reference_lists_every_public_name():
    names = re.findall(r"^::: mesoloop\.(\w+)$", (DOCS / "reference.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(names) == sorted(ml.__all__)


def test_documented_signatures_match_code():
    for name, documented in read_documented_signatures().items():
        member = operator.attrgetter(name)(ml)
        if documented.endswith("..."):
            assert format_parameters(member).startswith(documented.removesuffix("...")), name
        elif documented:
            assert format_parameters(member) == documented, name


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for file_name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / file_name if file_name else page
        assert target.exists(), file_name
        if anchor:
            assert anchor in read_heading_anchors(target)


def test_docstring_examples_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module_names = [module.name for module in pkgutil.walk_packages(ml.__path__, "mesoloop.")]
    # The CUDA modules need an optional dependency.
    modules = [importlib.import_module(name) for name in module_names if ".cuda." not in name]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 10
