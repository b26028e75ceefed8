"""Values, designs and the answers of the built-in goals as text, for the terminal, the report and notebooks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mesoloop.core.display import render_html_table
from mesoloop.core.estimate import Estimate

if TYPE_CHECKING:
    from mesoloop.learn.objectives.fit import Fit
    from mesoloop.learn.objectives.goals import Target
    from mesoloop.learn.objectives.learned import Learned
    from mesoloop.learn.objectives.pareto import FrontMember, ParetoFit

type Table = list[Sequence[str]]  # the first row is the header
MIN_FEASIBILITY = 0.5  # the probability from which a design is called feasible
_MAX_TIES_SHOWN = 8
_MAX_FRONT_MEMBERS_SHOWN = 20


@dataclass(frozen=True)
class Summary:
    """An answer as the terminal and the report show it."""

    headline: str
    tables: list[Table]

    def format_repr(self, class_name: str, warnings: Sequence[str]) -> str:
        """Return the headline, and a line for each warning that the headline does not contain."""
        lines = [self.headline, *(f"Warning: {warning}" for warning in warnings if warning not in self.headline)]
        return f"<{class_name}: {'\n '.join(lines)}>"

    def render_html(self, warnings: Sequence[str]) -> str:
        """Return the headline, the tables and a table of `warnings` as HTML."""
        warning_table: Table = [("warning",), *((warning,) for warning in warnings)]
        tables = _drop_empty_tables(*self.tables, warning_table) or [warning_table]
        return "".join(
            render_html_table(header, rows, caption="" if index else self.headline)
            for index, (header, *rows) in enumerate(tables)
        )


def format_value(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def format_assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {format_value(value)}" for name, value in values.items())


def format_interval(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.5g} to {interval[1]:.5g}"


def format_probability(probability: float) -> str:
    if probability < 0.01:
        return "<1%"
    return ">99%" if probability > 0.99 else f"{probability:.0%}"


def format_label(output: str, units: Mapping[str, str]) -> str:
    return f"{output} ({units[output]})" if units.get(output) else output


def format_target(target: Target) -> str:
    relation = {None: "", "lower": "≥ ", "upper": "≤ "}[target.bound]
    return f"{relation}{target.value:g}"


def describe_missed_targets(targets: Mapping[str, Target], confirmed: Mapping[str, Estimate]) -> str:
    """Return the sentence that compares the `confirmed` outputs with the `targets` that they miss."""
    clauses = [f"{name} is {confirmed[name]} instead of {format_target(target)}" for name, target in targets.items()]
    return f"The confirmation runs miss the target{'s' * (len(targets) > 1)}: {'; '.join(clauses)}."


def summarize_match(targets: Mapping[str, Target], fit: Fit, units: Mapping[str, str]) -> Summary:
    """Summarize a fit to `targets`. Targets that the confirmation runs miss come first."""
    sentences = []
    if fit.missed_targets:
        sentences.append(describe_missed_targets({name: targets[name] for name in fit.missed_targets}, fit.confirmed))
    best = fit.solutions[0]
    values = {name: Estimate(best.design[name], error) for name, error in best.errors.items()}
    location = format_assignments(best.design | values)
    if len(fit.solutions) > 1:
        sentences.append(f"{len(fit.solutions)} separate solutions were found for {', '.join(targets)}.")
        sentences.append(f"The first is at {location}.")
        design_table = _tabulate_solutions(fit, units)
    else:
        sentences.append(f"The closest match to {', '.join(targets)} is at {location}.")
        design_table = _tabulate_variables(fit)
    output_table = _tabulate_outputs({name: format_target(target) for name, target in targets.items()}, fit, units)
    return _add_constraints(Summary(" ".join(sentences), _drop_empty_tables(design_table, output_table)), fit)


def summarize_extremum(output: str, sign: int, fit: Fit, units: Mapping[str, str]) -> Summary:
    """Summarize the minimum (`sign` 1) or maximum (`sign` -1) of `output`."""
    if not fit.has_winner:
        summary = Summary(f"There is no winner: the designs' differences in {output} are consistent with noise.", [])
        return _add_constraints(summary, fit, f"The design {format_assignments(fit.design)}")
    goal_name, superlative = ("minimize", "lowest") if sign > 0 else ("maximize", "highest")
    estimate = fit.confirmed.get(output, fit.predicted[output])
    amount = f"{estimate} {units.get(output, '')}".strip()
    if estimate.error:
        amount += " in fresh runs" if output in fit.confirmed else ", unconfirmed,"
    headline = f"The {superlative} {output} found is {amount} at {format_assignments(fit.design)}"
    if fit.ties:
        headline += (
            f"; {len(fit.ties)} other design{'s are' if len(fit.ties) > 1 else ' is'} statistically tied with it"
        )
    output_table = _tabulate_outputs({output: goal_name}, fit, units)
    tables = _drop_empty_tables(_tabulate_variables(fit), output_table, _tabulate_ties(output, fit))
    return _add_constraints(Summary(f"{headline}.", tables), fit)


def summarize_front(fit: ParetoFit, units: Mapping[str, str]) -> Summary:
    """Summarize a Pareto front. A long one is shown by its most representative members."""
    *other_names, last_name = fit.goal.outputs
    count = len(fit.front)
    headline = f"The Pareto front of {', '.join(other_names)} and {last_name} has {count} design{'s' * (count > 1)}"
    if fit.ties:
        headline += f", and {len(fit.ties)} more may belong to it"
    headline += f". {'The best compromise is' if count > 1 else 'It is'} {format_assignments(fit.design)}."
    shown_designs = fit.select_representatives(_MAX_FRONT_MEMBERS_SHOWN)
    members = [member for member in fit.front if member.design in shown_designs]
    front_table = _tabulate_front(members, units)
    if count > len(members):
        front_table.append((f"and {count - len(members)} more", *[""] * (len(front_table[0]) - 1)))
    confirmation_table: Table = [("design in fresh runs", *(format_label(name, units) for name in fit.predicted))]
    for number, member in enumerate(members, 1):
        if member.confirmed:
            confirmation_table.append((str(number), *(str(member.confirmed.get(name, "")) for name in fit.predicted)))
    goal_texts = {name: "minimize" if fit.goal.get_sign(name) > 0 else "maximize" for name in fit.goal.outputs}
    output_table = _tabulate_outputs(goal_texts, fit, units)
    output_table[0] = ("output", "goal", "at the best compromise", *output_table[0][3:])
    tables = _drop_empty_tables(front_table, confirmation_table, output_table)
    return _add_constraints(Summary(headline, tables), fit)


def _add_constraints(summary: Summary, answer: Fit | Learned | ParetoFit, subject: str = "The design") -> Summary:
    """Return `summary` with the feasibility of the answer's design. An infeasible design is not presented as best."""
    if answer.feasibility is None:
        return summary
    table: Table = [("constraint", "probability")]
    table += [(text, format_probability(value)) for text, value in answer.constraint_probabilities.items()]
    probability = format_probability(answer.feasibility)
    if answer.is_feasible:
        headline = f"{summary.headline} {subject} is feasible with probability {probability}."
    else:
        headline = (
            f"No feasible design was found. The closest, {format_assignments(answer.design)}, "
            f"satisfies the constraints with probability {probability}."
        )
    return Summary(headline, [*summary.tables, table])


def summarize_accuracy(answer: Learned, units: Mapping[str, str]) -> Summary:
    """Summarize the prediction errors of the surrogates."""
    source = "test points" if answer.test_errors else "left-out trials"
    clauses = [f"{error:.1%} for {name}" for name, error in (answer.test_errors or answer.errors).items()]
    table: Table = [("output", "leave-one-out error", "test error", "stated error", "cross-validated R2", "kernel")]
    for name, error in answer.errors.items():
        fractions = error, answer.test_errors.get(name), answer.noise[name]
        percentages = [f"{fraction:.1%}" if fraction else "" for fraction in fractions]
        r2 = answer.validation[name].format_r2()
        table.append((format_label(name, units), *percentages, r2, answer.kernels[name]))
    summary = Summary(f"The surrogates predict {source} to {', '.join(clauses)}.", [table])
    return _add_constraints(summary, answer, f"The central design {format_assignments(answer.design)}")


def _drop_empty_tables(*tables: Table) -> list[Table]:
    return [table for table in tables if len(table) > 1]


def _tabulate_variables(fit: Fit) -> Table:
    table: Table = [("variable", "best", "95% interval of the optimum")]
    for name, interval in fit.intervals.items():
        table.append((name, format_value(fit.design[name]), format_interval(interval)))
    return table


def _tabulate_solutions(fit: Fit, units: Mapping[str, str]) -> Table:
    variable_headers = [f"{name} (95% interval)" if name in fit.intervals else name for name in fit.design]
    output_headers = [f"predicted {format_label(name, units)}" for name in fit.predicted]
    table: Table = [("solution", *variable_headers, *output_headers)]
    for number, solution in enumerate(fit.solutions, 1):
        cells = {name: format_value(value) for name, value in solution.design.items()}
        for name, interval in solution.intervals.items():
            cells[name] += f" ({format_interval(interval)})"
        table.append((str(number), *cells.values(), *map(str, solution.predicted.values())))
    return table


def _tabulate_front(members: Sequence[FrontMember], units: Mapping[str, str]) -> Table:
    first = members[0]
    header = ["design", *first.design, *(format_label(name, units) for name in first.predicted), "P(on the front)"]
    table: Table = [header + ["P(feasible)"] * (first.feasibility is not None)]
    for number, member in enumerate(members, 1):
        probabilities = [value for value in (member.probability, member.feasibility) if value is not None]
        cells = map(format_value, [number, *member.design.values(), *member.predicted.values()])
        table.append((*cells, *map(format_probability, probabilities)))
    return table


def _tabulate_outputs(goal_texts: Mapping[str, str], fit: Fit | ParetoFit, units: Mapping[str, str]) -> Table:
    table: Table = [("output", "goal", "predicted", "fresh runs", "cross-validated R2")]
    for name in fit.predicted:
        goal_text = goal_texts.get(name, "constrained")
        confirmed = str(fit.confirmed.get(name, ""))
        r2 = fit.validation[name].format_r2()
        table.append((format_label(name, units), goal_text, str(fit.predicted[name]), confirmed, r2))
    return table


def _tabulate_ties(output: str, fit: Fit) -> Table:
    table: Table = [("tied design", output, "runs")]
    table += [(format_assignments(tie.design), str(tie.value), str(tie.runs)) for tie in fit.ties[:_MAX_TIES_SHOWN]]
    if len(fit.ties) > _MAX_TIES_SHOWN:
        table.append((f"and {len(fit.ties) - _MAX_TIES_SHOWN} more", "", ""))
    return table
