"""Spaces, goals, surrogates and strategies. Nothing here knows how a design is evaluated."""
