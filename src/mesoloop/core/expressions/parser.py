"""Parse an expression: replace its names and literals by identifiers, then convert Python's syntax tree of the rest.

No input is compiled or executed, and only the node types that `_convert_node` lists are accepted.
"""

import ast
import itertools
import math
import re
from collections.abc import Collection

import numpy as np

from mesoloop.core.errors import InputError, make_unknown_name_error
from mesoloop.core.expressions.tree import FUNCTIONS, Call, Constant, Name, Node

MAX_EXPRESSION_LENGTH = 5000
MAX_DEPTH = 120  # a chain of subtractions over all 100 variables of a space fits

_KEYWORDS = "and", "or", "not", "if", "else", "in"
_CONSTANTS = {"pi": math.pi, "true": True, "false": False}
_WORD = rf"(?!(?:{'|'.join(_KEYWORDS)})\b)[^\W\d]\w*(?:\.\w+)*"
_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?)
    | (?P<string>"[^"]*"|'[^']*')
    | (?P<quoted_name>`[^`]+`)
    | (?P<keyword>(?:{"|".join(_KEYWORDS)})\b)
    | (?P<word>{_WORD}(?:[ ]+{_WORD})*)
    | (?P<operator>\*\*|//|[<>=!]=|=[<>]|[-+*/%^<>=(),\[\]≤≥≠·\u2212\u2013\u00d7])""",
    re.VERBOSE | re.IGNORECASE,
)
_OPERATOR_SPELLINGS = {
    "^": "**",
    "=": "==",
    "=<": "<=",
    "=>": ">=",
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
    "·": "*",
    "\N{MULTIPLICATION SIGN}": "*",
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
}
_UNIT_SUFFIX = re.compile(r" ?[(\[].*[)\]]$")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.And: "and",
    ast.Or: "or",
}
_SYNTAX_HELP = (
    "its syntax is invalid. Write numbers with a decimal point and no unit, multiplication as *, and a name with "
    "special characters in `backticks`"
)


def parse_expression(text: str, names: Collection[str], allow_unknown: bool) -> Node:
    """Return the syntax tree of `text`, with constant subexpressions evaluated.

    Args:
        text: The expression.
        names: The valid names. They match in any letter case, and may contain any character.
        allow_unknown: Whether other names are valid too.

    Raises:
        InputError: With a clause that gives the cause.
    """
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise InputError(f"it is longer than the limit of {MAX_EXPRESSION_LENGTH:,} characters")
    if text.strip() in names:
        return Name(text.strip())
    source, leaves = _substitute_leaves(text.translate(_STRAIGHT_QUOTES), names, allow_unknown)
    if source.count("(") != source.count(")"):
        raise InputError("its parentheses are unbalanced")
    try:
        with np.errstate(all="ignore"):
            return _convert_node(ast.parse(source, mode="eval").body, leaves, 0)
    except SyntaxError, RecursionError, MemoryError:
        raise InputError(_SYNTAX_HELP) from None


def _substitute_leaves(text: str, names: Collection[str], allow_unknown: bool) -> tuple[str, dict[str, Node]]:
    """Return `text` as Python source with an identifier for each name and literal, and the node of each identifier."""
    alternatives = [re.escape(name) for name in sorted(filter(str.strip, names), key=len, reverse=True)]
    known_name_pattern = re.compile(rf"(?:{'|'.join(alternatives) or '(?!)'})(?!(?<=\w)[\w.])", re.IGNORECASE)
    pieces = []
    leaves: dict[str, Node] = {}
    remainder = text.strip()
    while remainder:
        token = _TOKEN.match(remainder)
        known_name = known_name_pattern.match(remainder)
        if token and known_name and token.lastgroup in ("number", "keyword") and known_name.end() <= token.end():
            known_name = None  # such a name needs backticks
        if known_name and (not token or known_name.end() >= token.end()):
            token_type, token_text = "word", known_name[0]
        elif token:
            token_type, token_text = str(token.lastgroup), token[0]
        else:
            raise InputError(f"the character {remainder[0]!r} is invalid. Put a name that has it in `backticks`")
        remainder = remainder[len(token_text) :].lstrip()
        if token_type in ("operator", "keyword"):
            pieces.append(_OPERATOR_SPELLINGS.get(token_text, token_text.lower()))
        elif token_type == "word" and remainder.startswith("(") and token_text.lower() in FUNCTIONS:
            pieces.append(token_text.lower())
        elif token_type == "word" and remainder.startswith("("):
            if token_text.lower() in map(str.lower, names):
                raise InputError(_SYNTAX_HELP)
            error = _make_unknown_name_clause("function", token_text, FUNCTIONS)
            raise InputError(f"{error}. If it is a name, omit its unit, or put both in `backticks`")
        else:
            pieces.append(f"_{len(leaves)}")
            leaves[pieces[-1]] = _read_leaf(token_type, token_text, names, allow_unknown)
    return " ".join(pieces), leaves


def _read_leaf(token_type: str, text: str, names: Collection[str], allow_unknown: bool) -> Node:
    if token_type == "string":
        return Constant(text[1:-1])
    if token_type == "number":
        if not math.isfinite(float(text)):
            raise InputError("a number exceeds the range of double precision")
        is_integer = text.replace("_", "").isdigit() and float(text) < 2**53
        return Constant(int(float(text)) if is_integer else float(text))
    name = text[1:-1] if token_type == "quoted_name" else text
    matches = _match_names(name, names)
    if len(matches) == 1:
        return Name(matches[0])
    if token_type == "word" and name.lower() in _CONSTANTS:
        return Constant(_CONSTANTS[name.lower()])
    if not allow_unknown:
        raise _make_unknown_name_clause("name", name, names)
    return Name(name)


def _match_names(name: str, names: Collection[str]) -> list[str]:
    """Return the elements of `names` that equal `name`: exactly, or else in any letter case, or else without a unit."""
    if name in names:
        return [name]
    matches = {known for known in names if known.lower() == name.lower()}
    return list(matches or {known for known in names if _UNIT_SUFFIX.sub("", known).lower() == name.lower()})


def _make_unknown_name_clause(description: str, name: str, valid_names: Collection[str]) -> InputError:
    message = str(make_unknown_name_error(description, name, valid_names)).removesuffix(" Choose from: .")
    return InputError(f"u{message[1:].removesuffix('.')}")


def _convert_node(node: ast.expr, leaves: dict[str, Node], depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise InputError(f"it is nested past the limit of {MAX_DEPTH} levels")

    def convert_child(child: ast.expr) -> Node:
        return _convert_node(child, leaves, depth + 1)

    match node:
        case ast.Name(identifier) if identifier in leaves:
            return leaves[identifier]
        case ast.BinOp(left, operator, right):
            return _build_call(_SYMBOLS[type(operator)], convert_child(left), convert_child(right))
        case ast.UnaryOp(ast.Not(), operand):
            return _build_call("not", convert_child(operand))
        case ast.UnaryOp(operator, operand):
            return _build_call("-" if isinstance(operator, ast.USub) else "+", Constant(0), convert_child(operand))
        case ast.BoolOp(operator, operands):
            return _build_call(_SYMBOLS[type(operator)], *map(convert_child, operands))
        case ast.IfExp(condition, if_true, if_false):
            return _build_call("if", *map(convert_child, (condition, if_true, if_false)))
        case ast.Compare(ast.Name() as left, [ast.In() | ast.NotIn() as operator], [ast.List() | ast.Tuple() as items]):
            equalities = [_build_call("==", convert_child(left), convert_child(item)) for item in items.elts]
            if equalities:
                membership = _build_call("or", *equalities)
                return membership if isinstance(operator, ast.In) else _build_call("not", membership)
        case ast.Compare(left, operators, comparators) if all(type(operator) in _SYMBOLS for operator in operators):
            if any(isinstance(inner, ast.Compare) and len(inner.ops) > 1 for inner in _walk_nodes(comparators[:-1])):
                raise InputError("it nests chained comparisons")  # each level would double the size of the tree
            sides = [convert_child(operand) for operand in (left, *comparators)]
            comparisons = [
                _build_call(_SYMBOLS[type(operator)], *pair)
                for operator, pair in zip(operators, itertools.pairwise(sides), strict=True)
            ]
            return comparisons[0] if len(comparisons) == 1 else _build_call("and", *comparisons)
        case ast.Call(ast.Name(symbol), arguments, []) if symbol in FUNCTIONS:
            function = FUNCTIONS[symbol]
            if not function.min_argument_count <= len(arguments) <= function.max_argument_count:
                raise InputError(f"{symbol} does not take {len(arguments)} arguments")
            return _build_call(symbol, *map(convert_child, arguments))
    raise InputError(_SYNTAX_HELP)


def _walk_nodes(roots: list[ast.expr]) -> itertools.chain[ast.AST]:
    return itertools.chain.from_iterable(map(ast.walk, roots))


def _build_call(symbol: str, *arguments: Node) -> Node:
    call = Call(symbol, arguments)
    if not all(isinstance(argument, Constant) for argument in arguments):
        return call
    value = call.evaluate({})
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"a constant part of it is {value}, which is not a finite number")
    return Constant(value)
