"""Assemble the report as one self-contained HTML page."""

import base64
import hashlib
import html
import importlib.metadata
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from mesoloop.campaign.campaign import Answer, Campaign
from mesoloop.campaign.identity import get_revision
from mesoloop.core.files import open_atomic
from mesoloop.learn.objectives.measured import select_fixed_trials
from mesoloop.learn.objectives.pareto import ParetoFit
from mesoloop.learn.objectives.summaries import format_assignments
from mesoloop.learn.space.space import Design
from mesoloop.learn.trial import State, Trial
from mesoloop.report.context import ReportContext
from mesoloop.report.explanations import build_explanation_section, build_narrowing_section
from mesoloop.report.figures import Section
from mesoloop.report.search import build_progress_section
from mesoloop.report.surrogates import build_surrogate_section
from mesoloop.report.trade_offs import build_trade_off_section
from mesoloop.report.trial_table import build_trial_table

if TYPE_CHECKING:
    from mesoloop.study import Study

_TEMPLATE_DIRECTORY = Path(__file__).parent
_MAX_ROWS = 10_000
_INSIGHT_LEVEL_COUNT = 40
_LIBRARIES = "mesoloop", "numpy", "scipy", "numba", "scikit-learn", "shap", "plotly"


@dataclass(frozen=True, repr=False)
class Report:
    """The report of a campaign, which Jupyter displays inline.

    Attributes:
        headline: The answer in one sentence.
        html: The whole page, which needs no network connection.
    """

    headline: str
    html: str

    def __repr__(self) -> str:
        return f"<Report {self.headline!r}>"

    def _repr_html_(self) -> str:
        # The frame isolates the page's styles and scripts from the notebook. Without the base URL, a link to a
        # section would resolve against the notebook's URL.
        page = self.html.replace("<head>", '<head><base href="about:srcdoc">', 1)
        return (
            '<iframe title="mesoloop report" sandbox="allow-scripts allow-downloads" '
            f'style="width: 100%; height: 720px; border: 0" srcdoc="{html.escape(page)}"></iframe>'
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page to `path`, replacing any existing file atomically, and return the path."""
        with open_atomic(Path(path)) as file:
            file.write(self.html.encode())
        return Path(path)


def write_report(study: Study, campaign: Campaign, answer: Answer, path: Path | None = None) -> Path:
    """Write the report to `path`, by default `report.html` in the results directory, and return the path."""
    return build_report(campaign, answer, study).save(path or study.results / "report.html")


def build_report(campaign: Campaign, answer: Answer, study: Study | None = None) -> Report:
    """Return the report of `answer`. `study` adds its title, its run settings, and its model's units and plots."""
    units = study.output_units if study else {}
    context = ReportContext(answer.posterior.space, campaign.goal, units)
    search_trials = campaign.history()
    all_trials = campaign.history(None)
    summary = campaign.summarize_answer(answer, units)
    model_summary, caveats = _describe_model(study, campaign, answer.design) if study else ("", [])
    progress_section = build_progress_section(context, search_trials[-_MAX_ROWS:])
    analysis_sections = _build_analysis_sections(context, campaign, answer, study)
    leading_sections = {"progress": progress_section}
    if isinstance(answer, ParetoFit):
        comparable_trials = select_fixed_trials(context.space, search_trials[-_MAX_ROWS:])
        leading_sections = {"front": build_trade_off_section(context, answer, comparable_trials)} | leading_sections
    figures = [figure for section in (*leading_sections.values(), *analysis_sections) for figure in section.figures]
    figures_json = to_json_plotly([{"data": figure.traces, "layout": figure.layout} for figure in figures])
    scripts = get_plotlyjs(), (_TEMPLATE_DIRECTORY / "page.js").read_text("utf-8")

    loader = jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY)
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("page.html")
    page = template.render(
        title=_get_study_title(study) if study else "Campaign",
        summary=summary,
        trial_counts=_describe_trial_counts(search_trials),
        model_summary=model_summary,
        warnings=answer.warnings,
        caveats=caveats,
        leading_sections=leading_sections,
        analysis_sections=analysis_sections,
        trial_table=build_trial_table(context, all_trials[-_MAX_ROWS:]),
        omitted_count=max(len(all_trials) - _MAX_ROWS, 0),
        settings=_collect_settings(campaign, study),
        figures_json=figures_json.replace("<", "\\u003c"),  # so that no label can close the script element
        scripts=scripts,
        script_digests=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )
    return Report(summary.headline, page)


def _get_study_title(study: Study) -> str:
    return study.path.absolute().parent.name if study.path.stem == "study" else study.path.stem


def _describe_model(study: Study, campaign: Campaign, design: Design) -> tuple[str, list[str]]:
    """Return the summary and the caveats of the model that produced the stored trials."""
    stored_revision = get_revision({"model": campaign.get_stored_model()})
    installed_revision = type(study.create_model()).revision
    if stored_revision == installed_revision:
        model = study.create_model(design)
        prefix = f"{campaign.conditions[0].name}: " if campaign.conditions else ""
        return prefix + model.summary(), model.caveats()
    caveat = (
        f"The trials were computed by revision {stored_revision} of the model. "
        f"The installed revision is {installed_revision}, and its results can differ."
    )
    return f"Model {study.name}, revision {stored_revision}", [caveat]


def _describe_trial_counts(trials: Sequence[Trial]) -> str:
    done_count = sum(trial.state is State.DONE for trial in trials)
    if done_count == len(trials):
        return f"From {done_count} trials"
    return f"From {done_count} trials ({len(trials) - done_count} more failed or are unfinished)"


def _build_analysis_sections(
    context: ReportContext, campaign: Campaign, answer: Answer, study: Study | None
) -> list[Section]:
    """Return the non-empty sections that follow the table of trials."""
    explanations = campaign.explain()
    # A model's plots use its own output names, which conditions prefix.
    sections = [_build_insight_section(study, answer)] if study and not campaign.conditions else []
    for output, explanation in explanations.items():
        ranked_names = list(explanation.shapley.importance if explanation.shapley else context.space)
        surrogate = answer.posterior.surrogates[output]
        sections.append(
            build_surrogate_section(context, surrogate, output, answer.design, ranked_names, explanation.validation)
        )
    for output, explanation in explanations.items():
        sections.append(build_explanation_section(context, output, explanation))
    sections.append(build_narrowing_section(context, explanations))
    sections.append(_build_details_section(campaign, answer.design))
    return [section for section in sections if section.figures or section.notes]


def _build_insight_section(study: Study, answer: Answer) -> Section:
    """Return the section with the plots that the model derives from the surrogates."""
    space = study.space

    def restore_mixture_total(design: Design) -> Design:
        changes = {name: design[name] for name in space if design[name] != answer.design[name]}
        return space.vary_design(answer.design, changes)

    def predict_medians(designs: list[Design]) -> dict[str, Any]:
        return answer.posterior.predict_medians(space.encode([restore_mixture_total(design) for design in designs]))

    levels = {name: space.get_levels(name, _INSIGHT_LEVEL_COUNT) for name in space}
    plots = study.create_model().create_insight_plots(predict_medians, answer.design, levels)
    note = f"Predicted by the surrogates, with the other variables at {format_assignments(answer.design)}."
    return Section("Predicted trends", [plot.build_figure() for plot in plots], [note] if plots else [])


def _build_details_section(campaign: Campaign, design: Design) -> Section:
    """Return the section with the snapshot and the plots of one run of `design`, or else of the best trial."""
    title = "Run details"
    stored_run = campaign.details(design)
    if not stored_run:
        return Section(title, [])
    trial, details = stored_run
    figures = [replace(details.scene.build_figure(), title="The last frame")] if details.scene else []
    figures += [plot.build_figure() for plot in details.plots]
    return Section(title, figures, [f"One run, with seed {trial.seed}, at {format_assignments(trial.design)}."])


def _collect_settings(campaign: Campaign, study: Study | None) -> dict[str, dict[str, Any]]:
    """Return the non-empty tables of settings by heading."""
    stored_model = campaign.get_stored_model()
    model_settings = stored_model if isinstance(stored_model, dict) else {"description": stored_model}
    if study:
        run_settings = study.run.model_dump(exclude_none=True)
    else:
        run_settings = {"seed": campaign.seed, "strategy": type(campaign.strategy).__name__}
    versions = {"Python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
    tables = {
        "Model": {name: value for name, value in model_settings.items() if value is not None},
        "Design": {name: format_assignments(fields) for name, fields in campaign.space.describe().items()},
        "Conditions": {condition.name: format_assignments(condition.values) for condition in campaign.conditions},
        "Run": run_settings,
        "Versions": versions | {"report date": date.today().isoformat()},
    }
    return {heading: table for heading, table in tables.items() if table}
