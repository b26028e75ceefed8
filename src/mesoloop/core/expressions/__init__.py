"""Arithmetic expressions of named values: `{{ }}` templates in settings, and constraints."""

from mesoloop.core.expressions.expression import Constraint, Expression
from mesoloop.core.expressions.templates import find_template_names, has_templates, render_templates

__all__ = ["Constraint", "Expression", "find_template_names", "has_templates", "render_templates"]
