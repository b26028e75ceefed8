"""The three types of clause that a constraint on variables is split into."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mesoloop.core.errors import InputError, make_unknown_name_error
from mesoloop.core.expressions import Constraint
from mesoloop.core.expressions.tree import Call, Constant, Name, Node
from mesoloop.learn.space.variables import Choice, Real

type Clause = LinearClause | CountClause | GeneralClause
type ConstrainedVariable = Real | Choice


@dataclass(frozen=True)
class LinearClause:
    """The comparison of a weighted sum with `bound`, by `relation`: "<", "<=" or "==".

    Attributes:
        text: The source of the clause, for messages.
        measurement_tolerance: The absolute residual of an equality that a measured design may have, or None for
            the default.
    """

    text: str
    coefficients: dict[str, float]
    relation: str
    bound: float
    measurement_tolerance: float | None = None

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.coefficients)


@dataclass(frozen=True)
class CountClause:
    """At most `max_count` of the variables `names` are not zero."""

    text: str
    names: frozenset[str]
    max_count: int


@dataclass(frozen=True)
class GeneralClause:
    """Any other clause. It is known only through its values."""

    text: str
    constraint: Constraint

    @property
    def names(self) -> frozenset[str]:
        return self.constraint.names


def split_constraint(constraint: Constraint, variables: Mapping[str, ConstrainedVariable]) -> list[Clause]:
    """Return the clauses of `constraint`, each in the most specific type that represents it."""
    text = constraint.text
    _require_known_options(constraint.root, variables, text)
    clauses: list[Clause] = []
    for comparison in constraint.clauses:
        relation = comparison.root.symbol
        if not comparison.names:
            raise InputError(f'In the constraint "{text}": a comparison uses no variable.')
        if not all(isinstance(variables[name], Real) for name in comparison.names):
            clauses.append(GeneralClause(text, comparison))
        elif linear_form := comparison.linear_form:
            coefficients, constant = linear_form
            if not all(map(math.isfinite, [*coefficients.values(), constant])):
                raise InputError(f'In the constraint "{text}": a coefficient exceeds the range of double precision.')
            clauses.append(LinearClause(text, {name: -c for name, c in coefficients.items()}, relation, constant))
        else:
            count_clause = _match_count_clause(comparison, text)
            if count_clause:
                clauses.append(count_clause)
            if not count_clause or relation == "==":
                clauses.append(GeneralClause(text, comparison))
    return clauses


def _match_count_clause(comparison: Constraint, text: str) -> CountClause | None:
    match comparison.root:
        case Call(
            "<" | "<=" | "==" as relation, (Call("count_nonzero", arguments), Constant(int() | float() as limit))
        ):
            if all(isinstance(argument, Name) for argument in arguments) and len(arguments) == len(comparison.names):
                max_count = math.ceil(limit) - 1 if relation == "<" else math.floor(limit)
                return CountClause(text, comparison.names, min(max_count, len(arguments)))
    return None


def _require_known_options(node: Node, variables: Mapping[str, ConstrainedVariable], text: str) -> None:
    """Refuse the comparison of a choice with a string that is not among its values, since it is a misspelling."""
    match node:
        case Call("==" | "!=", (Name(name), Constant(str(option))) | (Constant(str(option)), Name(name))):
            variable = variables[name]
            if not isinstance(variable, Choice):
                raise InputError(f'In the constraint "{text}": {name} is a number, and {option!r} is text.')
            if option not in variable:
                error = make_unknown_name_error(f"value of {name}", option, map(str, variable.values))
                raise InputError(f'In the constraint "{text}": {error}')
        case Call(_, arguments):
            for argument in arguments:
                _require_known_options(argument, variables, text)
